#pragma once

#include <type_traits>
#include <utility>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cpu/attention.hpp"
#include "stagecraft/ops/head_wise.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/attention.cuh"
#endif

namespace stagecraft {

/// Appends the keys and values in each row to a layer of the KV cache, and attends causally with its
/// queries. Query head `h` reads KV head `h / group`. `Variant` is an attention variant or, if that needs
/// memory, a function that makes one from the plan.
template <fixed_string In, fixed_string Out, class Variant = causal>
class attention : public tensor_op<"attention", role::attention, Out, In> {
 public:
  /// A `scale` of 0 means head_size ^ -0.5.
  explicit attention(head_shape shape, Variant variant = {}, float scale = 0)
      : shape_(shape), variant_(std::move(variant)), scale_(scale) {}

  tensor lower(auto& plan, const tensor& input) const { return emit(plan, describe(plan, input)); }

  heads_call describe(auto& plan, const tensor& input) const {
    heads_call call{.input = input};
    detail::agree_on_heads("attention", call, shape_);
    call.cache = plan.cache(
        {call.shape.heads, call.shape.kv_heads, round_up(shape_.head_size, plan.device().head_multiple)},
        true);
    return call;
  }

  tensor emit(auto& plan, const heads_call& heads) const {
    // Layers with and without a window can then share a list, and those without keep the plain kernels.
    if constexpr (std::is_same_v<Variant, sliding_window>) {
      if (variant_.is_unlimited()) return launch(plan, heads, causal{});
    }
    return launch(plan, heads, variant_for(plan));
  }

 private:
  template <class Plan, class Hooks>
  tensor launch(Plan& plan, const heads_call& heads, const Hooks& hooks) const {
    const head_shape& shape = heads.shape;
    const tensor output = plan.allocate(shape.query_width(), row_kind::tokens, heads.input.type);
    attention_call<Hooks> call{heads.input, shape, heads.cache, output, hooks, scale_};
    if (heads.input.share == row_share::heads) {
      plan.writes_share(row_share::slice);
      start_at_head(call.variant, plan.share().tensor_rank * shape.heads);
    }
    const bool on_gpu = plan.device().on_gpu;
    if (on_gpu) {
      call.partials = static_cast<float*>(
          plan.scratch(gpu_layout::attention_partials(shape, plan.limits()) * sizeof(float)));
      call.counters = static_cast<unsigned*>(
          plan.zeros(gpu_layout::attention_counters(shape, plan.limits()) * sizeof(unsigned)));
    }
    if constexpr (Plan::fuses) {
      // With one new token in each sequence, no query needs a key that another block appends.
      if (plan.device().fuse && (plan.kind().one_token_each || !on_gpu)) {
        plan.launch(decode_attention_call<Hooks>{call, heads.transform});
        return output;
      }
    }
    call.input = detail::launch_heads(plan, heads, on_gpu ? shape.query_width() : heads.input.width);
    plan.launch(call);
    return output;
  }

  template <class Plan>
  auto variant_for(Plan& plan) const {
    if constexpr (std::is_invocable_v<const Variant&, Plan&>) {
      return variant_(plan);
    } else {
      return variant_;
    }
  }

  head_shape shape_;
  Variant variant_;
  float scale_;
};

}  // namespace stagecraft
