#pragma once

#include <algorithm>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {
namespace native_kernels {

/// The values that FP8 tensor cores are given: E4M3, with a scale for each token.
inline matrix rounded_to_fp8(const tensor& input, int rows) {
  matrix rounded(rows, input.width);
  for (int row = 0; row < rows; ++row) {
    const vector_view values = row_of(input, row);
    const float scale = std::max(values.cwiseAbs().maxCoeff(), 0x1p-100F) / fp8_format::largest;
    for (int i = 0; i < input.width; ++i)
      rounded(row, i) = fp8_format::level(fp8_format::nearest(values[i] * (1 / scale))) * scale;
  }
  return rounded;
}

}  // namespace native_kernels

/// The product and the bias alone: the native back end fuses nothing. Each token is a matrix-vector product
/// of its own, so that its bits do not depend on the batch.
inline auto kernel_for(native /*backend*/, const linear_call<>& /*call*/) {
  return [](const linear_call<>& call, const native::step& step) {
    using namespace native_kernels;
    constexpr int block_rows = 32;  // Stays in cache from one token to the next.
    const int rows = step.batch.rows_of(call.input);
    tensor input = call.input;
    matrix rounded;
    if (gpu_layout::takes_fp8_inputs(call.weight.coding, call.weight.columns)) {
      rounded = rounded_to_fp8(input, rows);
      input = {rounded.data(), input.width, input.type, input.rows};
    }
    step.parallel_for(ceil_div(call.weight.rows, block_rows), [&](int block) {
      const int first = block * block_rows;
      const int count = std::min(block_rows, call.weight.rows - first);
      for (int row = 0; row < rows; ++row) {
        vector_view output(call.output.row<float>(row) + first, count);
        output.noalias() = matrix_of(call.weight).middleRows(first, count) * row_of(input, row);
        if (call.bias != nullptr) output += vector_at(call.bias, call.weight.rows).segment(first, count);
      }
    });
  };
}

}  // namespace stagecraft
