#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <random>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "stagecraft/kernels/cpu/runtime.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft::test {

/// Calls `use` with a value of the C++ type that stores `type`. Eigen's conversions are the reference.
inline auto with_stored(element_type type, const auto& use) {
  if (type == element_type::bf16) return use(Eigen::bfloat16());
  if (type == element_type::f16) return use(Eigen::half());
  return use(0.0F);
}

/// Numbers in an element type, in memory of exactly their size.
struct typed_values {
  element_type type;
  std::vector<std::byte> bytes;

  typed_values(element_type stored, const std::vector<float>& values)
      : type(stored), bytes(values.size() * size_of(type)) {
    with_stored(type, [&]<class T>(T) {
      std::ranges::transform(values, reinterpret_cast<T*>(bytes.data()), [](float x) { return T(x); });
    });
  }

  [[nodiscard]] std::vector<float> floats() const {
    return with_stored(type, [&]<class T>(T) {
      const auto* first = reinterpret_cast<const T*>(bytes.data());
      return std::vector<float>(first, first + (bytes.size() / sizeof(T)));
    });
  }

  tensor rows(int width, int first = 0) {
    return {bytes.data() + (size_of(type) * width * first), width, type};
  }
};

/// Runs for each instruction set that the processor has, in each type.
class CpuKernels : public testing::TestWithParam<std::tuple<instruction_set, element_type>> {
 protected:
  void SetUp() override {
    if (!can_run(set)) GTEST_SKIP() << "this processor has no " << name_of(set);
  }

  int pick(int least, int most) { return std::uniform_int_distribution(least, most)(random); }

  typed_values noise(std::size_t count, float deviation = 1) {
    std::vector<float> values(count);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>(0, deviation)(random); });
    return {type, values};
  }
  [[nodiscard]] typed_values unset(std::size_t count) const { return {type, std::vector<float>(count, NAN)}; }

  /// The largest relative error of one rounding to a type or, for fp32, what its sums leave.
  static double rounding_of(element_type stored) {
    if (stored == element_type::f32) return 0x1p-19;
    return stored == element_type::bf16 ? 0x1p-8 : 0x1p-11;
  }
  [[nodiscard]] double rounding() const { return rounding_of(type); }

  /// The root-mean-square error must be within `roundings` of the values' own.
  void expect_close(const std::vector<float>& got, const std::vector<float>& expected,
                    double roundings) const {
    expect_within(got, expected, roundings * rounding());
  }

  static void expect_within(const std::vector<float>& got, const std::vector<float>& expected, double share) {
    ASSERT_EQ(got.size(), expected.size());
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < got.size(); ++i) {
      error += std::pow(got[i] - expected[i], 2);
      size += std::pow(expected[i], 2);
    }
    EXPECT_LE(std::sqrt(error), share * std::sqrt(size));
  }

  instruction_set set = std::get<0>(GetParam());
  element_type type = std::get<1>(GetParam());
  std::mt19937 random{7};
};

}  // namespace stagecraft::test
