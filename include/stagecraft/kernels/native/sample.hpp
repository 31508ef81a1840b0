#pragma once

#include <cmath>
#include <span>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/native/sampler.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {
namespace native_kernels {

inline float log_probability(const vector_view& logits, token_id token) {
  const float largest = logits.maxCoeff();
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  return logits[token] - largest - static_cast<float>(std::log(total));
}

}  // namespace native_kernels

inline auto kernel_for(native /*backend*/, const sample_call& /*call*/) {
  return [](const sample_call& call, const native::step& step) {
    using namespace native_kernels;
    step.parallel_for(step.batch.outputs, [&](int output) {
      const output_request& request = step.batch.requests[output];
      const vector_view logits = row_of(call.logits, output);
      step.batch.publish(output, draw(std::span(logits.data(), logits.size()),
                                      {request.sampling, step.batch.positions[request.token]}));
      if (request.target != no_token)
        step.batch.results[output].target_logprob = log_probability(logits, request.target);
    });
  };
}

}  // namespace stagecraft
