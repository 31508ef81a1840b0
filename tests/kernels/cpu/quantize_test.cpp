#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "stagecraft/core/formats.hpp"

namespace stagecraft::test {

TEST(Quantize, E4M3LevelsFollowTheirDefinition) {
  for (unsigned code = 0; code < 256; ++code) {
    const int exponent = (code >> 3U) & 15U;
    const double size = std::ldexp((exponent > 0 ? 8 : 0) + (code & 7U), std::max(exponent, 1) - 10);
    ASSERT_EQ(fp8_format::level(code), code < 128 ? size : -size);
    if (size > 0 && size <= 448) {
      ASSERT_EQ(fp8_format::nearest(fp8_format::level(code)), code);
    }
  }
  EXPECT_EQ(fp8_format::level(fp8_format::nearest(-INFINITY)), -448);
  EXPECT_EQ(fp8_format::nearest(NAN), 0U);
}

TEST(Quantize, EachValueGetsTheNearestCodeOfAScaleThatFitsItsGroup) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 90; ++trial) {
    const weight_format& format = *format_list<int8_format, int4_format, fp8_format>::all.at(trial % 3);
    const coded_rows shape = weight_coding{&format, format.group}.shape(3, 1 + (random() % 300));
    std::vector<float> room(shape.bytes());
    const coded_rows coded = shape.placed_at(room.data());
    std::vector<float> values(shape.rows * shape.columns);  // The first row stays zeros.
    std::normal_distribution<float> noise(trial % 2, std::pow(10.0F, (trial % 7) - 4));
    std::generate(values.begin() + shape.columns, values.end(), [&] { return noise(random); });
    format.quantize(values.data(), coded);
    for (int index = 0; index < shape.rows * shape.groups(); ++index) {
      const int column = index % shape.groups() * shape.group;
      const int first = (index / shape.groups() * shape.columns) + column;
      const auto value_of = [&](unsigned code) {
        return (double{format.level(code)} - coded.zeros[index]) * coded.scales[index];
      };
      double low = 0;
      double high = 0;
      for (int i = first; i < first + std::min(shape.group, shape.columns - column); ++i) {
        double least = INFINITY;
        for (unsigned code = 0; code < 1U << format.bits; ++code)
          least = std::min(least, std::abs(value_of(code) - values[i]));
        // The level that is wanted is itself rounded to fp32.
        ASSERT_LE(std::abs(value_of(coded.codes[i]) - values[i]), least + (0x1p-14 * coded.scales[index]));
        low = std::min<double>(low, values[i]);
        high = std::max<double>(high, values[i]);
      }
      const double fitting =
          format.has_zeros ? (high - low) / 15 : std::max(high, -low) / (format.is_integer ? 127 : 448);
      ASSERT_NEAR(coded.scales[index], fitting, 0x1p-7 * fitting) << format.name;
    }
  }
}

}  // namespace stagecraft::test
