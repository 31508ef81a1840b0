#pragma once

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {

inline auto kernel_for(native /*backend*/, const embedding_call& /*call*/) {
  return [](const embedding_call& call, const native::step& step) {
    using namespace native_kernels;
    for (int token = 0; token < step.batch.tokens; ++token) {
      const int index = call.row_of(step.batch, token);
      if (index < 0) row_of(call.output, token).setZero();
      if (index >= 0) row_of(call.output, token) = matrix_of(call.table).row(index);
    }
  };
}

inline auto kernel_for(native /*backend*/, const gather_call& /*call*/) {
  return [](const gather_call& call, const native::step& step) {
    using namespace native_kernels;
    for (int output = 0; output < step.batch.outputs; ++output) {
      row_of(call.output, output) = row_of(call.input, step.batch.requests[output].token);
    }
  };
}

}  // namespace stagecraft
