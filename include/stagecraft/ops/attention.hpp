#pragma once

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/native/attention.hpp"
#include "stagecraft/ops/head_wise.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/attention.cuh"
#include "stagecraft/kernels/cuda/decode_attention.cuh"
#endif

namespace stagecraft {

/// Appends the keys and values in each row to a layer of the KV cache, and attends causally with its
/// queries. Query head `h` reads KV head `h / group`, and scores are scaled by `head_size ^ -0.5`.
template <fixed_string In, fixed_string Out>
class attention : public tensor_op<"attention", role::attention, Out, In> {
 public:
  explicit attention(head_shape shape) : shape_(shape) {}

  tensor lower(auto& plan, const tensor& input) const { return emit(plan, describe(plan, input)); }

  heads_call describe(auto& plan, const tensor& input) const {
    heads_call call{.input = input};
    detail::agree_on_heads("attention", call, shape_);
    call.cache = plan.cache(shape_);
    return call;
  }

  template <class Plan>
  tensor emit(Plan& plan, const heads_call& call) const {
    const tensor output = plan.allocate(shape_.query_width(), row_kind::tokens, call.input.type);
    if constexpr (Plan::backend::fuses) {
      // With one new token in each sequence, no query needs a key that another block appends.
      if (plan.device().fuse && plan.kind().one_token_each &&
          shape_.head_size <= plan.device().largest_fused_head) {
        void* partials = plan.scratch(gpu_layout::partial_floats(shape_, plan.limits()) * sizeof(float));
        void* arrivals = plan.zeros(sizeof(unsigned) * plan.limits().sequences * shape_.heads);
        plan.launch(decode_attention_call{call, output, static_cast<float*>(partials),
                                          static_cast<unsigned*>(arrivals)});
        return output;
      }
    }
    plan.launch(attention_call{detail::launch_heads(plan, call), shape_, call.cache, output});
    return output;
  }

 private:
  head_shape shape_;
};

}  // namespace stagecraft
