#include "stagecraft/core/formats.hpp"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <cmath>
#include <cstddef>
#include <random>
#include <vector>

#include "guides/own_format.hpp"
#include "stagecraft/kernels/common/packed_chunk.hpp"

namespace formats_test {

using namespace stagecraft;

/// From the OCP 8-bit floating point specification.
double e4m3(unsigned code) {
  const int exponent = static_cast<int>(code / 8 % 16);
  const double mantissa = (code % 8) / 8.0;
  return (code < 128 ? 1 : -1) *
         (exponent == 0 ? std::ldexp(mantissa, -6) : std::ldexp(1 + mantissa, exponent - 7));
}

TEST(Formats, Fp8RoundsToTheNearestLevelWithTiesToEven) {
  for (unsigned code = 0; code < 256; ++code) EXPECT_EQ(fp8_format::level(code), e4m3(code));
  for (unsigned code = 0; code < 126; ++code) {
    const auto middle = static_cast<float>((e4m3(code) + e4m3(code + 1)) / 2);
    EXPECT_EQ(fp8_format::nearest(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(fp8_format::nearest(middle), code + (code % 2));
    EXPECT_EQ(fp8_format::nearest(-std::nextafter(middle, 1e3F)), 129 + code);
  }
  EXPECT_EQ(fp8_format::nearest(1e9F), 126);
}

RC_GTEST_PROP(Formats, QuantisingTakesTheNearestOfAGroupsLevels, ()) {
  const weight_format& format =
      **rc::gen::element(format_of<fp8_format>, format_of<int8_format>, format_of<int4_format>);
  const int columns = *rc::gen::inRange(1, 300);
  const float size = std::exp2(static_cast<float>(*rc::gen::inRange(-30, 10)));
  std::normal_distribution<float> normal(size * static_cast<float>(*rc::gen::inRange(-4, 5)), size);
  std::mt19937 random(columns);
  std::vector<float> values(columns);
  for (float& value : values) value = normal(random);

  const coded_rows shape = weight_coding{&format, format.group}.shape(1, columns);
  std::vector<float> room(shape.bytes());
  const coded_rows codes = shape.placed_at(room.data());
  format.quantize(values.data(), codes);
  std::vector<float> back(columns);
  decode_row(format, codes, 0, back.data());
  for (int i = 0; i < columns; ++i) {
    const int group = i / codes.group;
    const double scale = codes.scales[group];
    const double error = std::abs(back[i] - values[i]) - (scale / 1000);
    RC_ASSERT(error <= (format.is_integer ? scale / 2 : (std::abs(values[i]) / 16) + (scale / 1024)));
    for (unsigned code = 0; code < 1U << format.bits; ++code)
      RC_ASSERT(error <= std::abs(((double{format.level(code)} - codes.zeros[group]) * scale) - values[i]));
  }
}

TEST(Formats, ZerosStayZeros) {
  for (const weight_format* format :
       {format_of<fp8_format>, format_of<int8_format>, format_of<int4_format>, format_of<guide::squares>}) {
    const std::vector<float> zeros(40);
    std::vector<float> room(40);
    const coded_rows codes = coded_rows{1, 40, 32}.placed_at(room.data());
    format->quantize(zeros.data(), codes);
    std::vector<float> back(40, 1);
    decode_row(*format, codes, 0, back.data());
    EXPECT_EQ(back, zeros) << format->name;
  }
}

TEST(Formats, APrunedMatrixDoesNotPackWell) {
  constexpr std::size_t length = 1000;
  std::mt19937 random(1);
  std::vector<float> values(16 * length);
  for (float& value : values) value = std::normal_distribution<float>(0, 0.02F)(random);
  EXPECT_TRUE(packed_chunk::mostly_fit(values, length));
  for (std::size_t i = 0; i < values.size(); i += 7) values[i] = 0;
  EXPECT_FALSE(packed_chunk::mostly_fit(values, length));
}

}  // namespace formats_test
