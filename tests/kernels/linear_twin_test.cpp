#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "stagecraft/kernels/native/linear.hpp"
#include "support/ragged_batch.hpp"

namespace linear_twin_test {

using namespace stagecraft;

/// The product of each token with the identity matrix. Tokens are padded with zeros to `width`.
std::vector<std::vector<float>> inputs_as_seen(std::vector<std::vector<float>> tokens, int width,
                                               const weight_coding& coding) {
  native_kernels::matrix identity = native_kernels::matrix::Identity(width, width);
  const int rows = static_cast<int>(tokens.size());
  native_kernels::matrix input = native_kernels::matrix::Zero(rows, width);
  native_kernels::matrix output(rows, width);
  for (int row = 0; row < rows; ++row) std::ranges::copy(tokens[row], &input(row, 0));
  const linear_call<> call{.input = {input.data(), width},
                           .weight = {identity.data(), width, width, weight_layout::matrix, coding},
                           .output = {output.data(), width}};
  const test::ragged_batch batch({{0, rows, {0}}});
  kernel_for(native{}, call)(call, {batch.view(batch.words.data())});
  for (int row = 0; row < rows; ++row)
    tokens[row].assign(&output(row, 0), &output(row, 0) + tokens[row].size());
  return tokens;
}

TEST(NativeLinear, RoundsEachTokenToE4M3WhereTheGpuWould) {
  // E4M3 has three bits of mantissa, and steps of 2^-9 below 2^-6. Ties go to the even code. The tokens'
  // scales are 1, 4 and the least that there is.
  const std::vector<std::vector<float>> tokens{
      {448, 17, 19, -1.1F, 300, 0.003F, 0.0009F}, {-1792, 68, 76, 4.4F, 0.003F}, {0, 0}};
  const std::vector<std::vector<float>> rounded{
      {448, 16, 20, -1.125F, 288, 0x1p-8F, 0}, {-1792, 64, 80, 4.5F, 0}, {0, 0}};
  const auto fp8 = [](int group, bool coarse) {
    return weight_coding{.format = format_of<fp8_format>, .group = group, .coarse_inputs = coarse};
  };
  EXPECT_EQ(inputs_as_seen(tokens, 48, fp8(0, true)), rounded);
  EXPECT_EQ(inputs_as_seen(tokens, 256, fp8(128, true)), rounded);
  EXPECT_EQ(inputs_as_seen(tokens, 48, fp8(0, false)), tokens);
  EXPECT_EQ(inputs_as_seen(tokens, 40, fp8(0, true)), tokens);
  EXPECT_EQ(inputs_as_seen(tokens, 256, fp8(64, true)), tokens);
  EXPECT_EQ(inputs_as_seen(tokens, 48, {.format = format_of<int8_format>, .coarse_inputs = true}), tokens);
}

}  // namespace linear_twin_test
