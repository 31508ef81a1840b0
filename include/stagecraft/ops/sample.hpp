#pragma once

#include <algorithm>

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/kernels/cpu/sample.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/sample.cuh"
#endif

namespace stagecraft {

/// Draws the next token from each row of fp32 logits, by that row's settings and rules in the batch, and
/// finds the log-probabilities that it asks for.
template <fixed_string Logits, fixed_string Out>
struct sample : model_op<"sample", role::alone, key<Out, token_ids>, key<Logits, tensor>> {
  token_ids lower(auto& plan, const tensor& logits) const {
    require(logits.type == element_type::f32 && logits.rows == row_kind::outputs,
            "sample: \"{}\" must come from output_rows and a linear with fp32_output", Logits.view());
    require(logits.width <= token_mass::most_tokens, "sample: the vocabulary is {}; the most is {}",
            logits.width, token_mass::most_tokens);
    plan.expose_logits(logits);
    plan.launch(sample_call{
        logits, static_cast<sample_state*>(plan.zeros(sizeof(sample_state) * plan.limits().outputs)),
        static_cast<float*>(plan.scratch(sizeof(float) * logits.width *
                                         std::min(plan.limits().outputs, sample_call::scratch_rows)))});
    return {};
  }
};

}  // namespace stagecraft
