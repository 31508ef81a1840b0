#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include <array>
#include <cstdint>
#include <vector>

#include "stagecraft/core/dlpack_view.hpp"
#include "stagecraft/core/eigen_view.hpp"
#include "support/errors.hpp"

namespace stagecraft::test {
namespace {

using row_major = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

RC_GTEST_PROP(views, a_matrix_passes_through_dlpack_without_a_copy, ()) {
  row_major matrix = row_major::Random(*rc::gen::inRange(0, 9), *rc::gen::inRange(1, 9));
  const auto [values, rows] = from_eigen(matrix);
  const tensor_rows back = from_dlpack(to_dlpack(values, rows)->dl_tensor);
  const bool is_equal = back.values.data == matrix.data() && to_eigen(back.values, back.rows) == matrix;
  RC_ASSERT(is_equal);
}

TEST(views, dlpack_gets_the_codes_of_its_specification) {
  const dlpack_view view = to_dlpack({nullptr, 5, element_type::bf16}, 3, {kDLCUDA, 1});
  const DLTensor& described = view->dl_tensor;
  EXPECT_THAT((std::vector<int>{described.dtype.code, described.dtype.bits, described.device.device_type,
                                described.device.device_id}),
              testing::ElementsAre(4, 16, 2, 1));
  EXPECT_THAT(std::vector(described.shape, described.shape + described.ndim), testing::ElementsAre(3, 5));
  EXPECT_EQ(to_dlpack({nullptr, 5, element_type::f16}, 3)->dl_tensor.dtype.code, 2);
}

TEST(views, what_is_no_dense_float_tensor_is_refused) {
  std::array<float, 25> memory{};
  std::array<std::int64_t, 3> shape{2, 3, 4};
  DLTensor source{memory.data(), {kDLCPU, 0}, 3, {kDLFloat, 32, 1}, shape.data(), nullptr, 4};
  EXPECT_EQ(from_dlpack(source).rows, 6);
  EXPECT_EQ(from_dlpack(source).values.data, &memory[1]);
  EXPECT_THAT([&] { to_eigen<Eigen::half>(from_dlpack(source).values, 6); },
              fails_with("float32", "float16"));
  source.dtype.code = kDLInt;
  EXPECT_THAT([&] { from_dlpack(source); }, fails_with("type code 0"));
  std::array<std::int64_t, 3> strides{12, 1, 3};
  source.strides = strides.data();
  EXPECT_THAT([&] { from_dlpack(source); }, fails_with("row-major", "axis 2"));
  Eigen::MatrixXf by_columns(2, 3);
  EXPECT_THAT([&] { from_eigen(by_columns); }, fails_with("row-major"));
}

}  // namespace
}  // namespace stagecraft::test
