#pragma once

#include <algorithm>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {

/// The product and the bias alone: the native back end fuses nothing. Each token is a matrix-vector product
/// of its own, so that its bits do not depend on the batch.
inline auto kernel_for(native /*backend*/, const linear_call<>& /*call*/) {
  return [](const linear_call<>& call, const native::step& step) {
    using namespace native_kernels;
    constexpr int block_rows = 32;  // Stays in cache from one token to the next.
    const int rows = step.batch.rows_of(call.input);
    step.parallel_for(ceil_div(call.weight.rows, block_rows), [&](int block) {
      const int first = block * block_rows;
      const int count = std::min(block_rows, call.weight.rows - first);
      for (int row = 0; row < rows; ++row) {
        vector_view output(call.output.row<float>(row) + first, count);
        output.noalias() = matrix_of(call.weight).middleRows(first, count) * row_of(call.input, row);
        if (call.bias != nullptr) output += vector_at(call.bias, call.weight.rows).segment(first, count);
      }
    });
  };
}

}  // namespace stagecraft
