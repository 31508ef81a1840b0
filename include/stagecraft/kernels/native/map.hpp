#pragma once

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {
namespace native_kernels {

struct unrounded {
  STAGECRAFT_HOST_DEVICE float operator()(float value) const { return value; }
};

}  // namespace native_kernels

template <class Tail>
auto kernel_for(native /*backend*/, const map_call<Tail>& /*call*/) {
  return [](const map_call<Tail>& call, const native::step& step) {
    using namespace native_kernels;
    step.parallel_for(step.batch.rows_of(call.input), [&](int row) {
      const vector_view input = row_of(call.input, row);
      vector_view output = row_of(call.output, row);
      for (int i = 0; i < call.output.width; ++i) {
        const float partner = call.tail.paired ? input[call.output.width + i] : 0;
        const float residual = call.tail.residual.width > 0 ? row_of(call.tail.residual, row)[i] : 0;
        output[i] = call.tail(input[i], partner, residual, unrounded{});
      }
    });
  };
}

}  // namespace stagecraft
