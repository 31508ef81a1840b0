#include "stagecraft/core/thrust_view.cuh"

#include <gmock/gmock.h>
#include <thrust/device_vector.h>
#include <thrust/host_vector.h>

#include "support/device_array.cuh"
#include "support/errors.hpp"

namespace stagecraft::test {
namespace {

TEST(views, a_thrust_vector_gives_rows) {
  thrust::host_vector<__half> vector(12);
  const tensor_rows view = from_thrust(vector, 4);
  EXPECT_EQ(view.rows, 3);
  EXPECT_EQ(view.values.type, element_type::f16);
  EXPECT_EQ(to_thrust<__half>(view.values, 2).second.get(), &vector[8]);
  EXPECT_THAT([&] { from_thrust(vector, 5); }, fails_with("12 elements", "5"));
}

TEST(views, a_device_vector_survives_a_round_trip) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  thrust::device_vector<float> vector(6, 2.5F);
  const auto [first, last] = to_thrust<float>(from_thrust(vector, 3).values, 2);
  const thrust::host_vector<float> copy(first, last);
  EXPECT_THAT(std::vector<float>(copy.begin(), copy.end()),
              testing::ElementsAre(2.5F, 2.5F, 2.5F, 2.5F, 2.5F, 2.5F));
}

}  // namespace
}  // namespace stagecraft::test
