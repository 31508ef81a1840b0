#pragma once

#include <span>

#include "stagecraft/kernels/native/sampler.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {

inline auto kernel_for(native /*backend*/, const sample_call& /*call*/) {
  return [](const sample_call& call, const native::step& step) {
    step.parallel_for(step.batch.outputs, [&](int output) {
      native_kernels::sample_output(call, step.batch, output, [](std::span<const float> logits) {
        return native_kernels::logit_row{logits};
      });
    });
  };
}

}  // namespace stagecraft
