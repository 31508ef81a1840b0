#pragma once

#include <span>

#include "stagecraft/kernels/cpu/logit_row.hpp"
#include "stagecraft/kernels/cpu/step.hpp"
#include "stagecraft/kernels/native/sampler.hpp"

namespace stagecraft {
namespace cpu_kernels {

inline void sample(const sample_call& call, const step& on) {
  on.parallel(on.batch.outputs, [&](carver& /*memory*/) {
    return [&](int output) {
      native_kernels::sample_output(
          call, on.batch, output, [&](std::span<const float> logits) { return logit_row(logits, on.math); });
    };
  });
}

}  // namespace cpu_kernels

inline auto kernel_for(cpu /*backend*/, const sample_call& /*call*/) { return &cpu_kernels::sample; }

}  // namespace stagecraft
