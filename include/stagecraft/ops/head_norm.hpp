#pragma once

#include <utility>

#include "stagecraft/ops/head_wise.hpp"

namespace stagecraft {

/// An RMSNorm over each query head and each key head, with the weights `q_norm` and `k_norm`, to which
/// `weight_offset` is added.
template <fixed_string In, fixed_string Out>
class head_norm : public tensor_op<"head_norm", role::head_norm, Out, In> {
 public:
  head_norm(weights w, head_shape shape, float epsilon, float weight_offset = 0)
      : weights_(std::move(w)), shape_(shape), epsilon_(epsilon), weight_offset_(weight_offset) {}

  tensor lower(auto& plan, const tensor& input) const { return detail::lower_head_wise(plan, input, *this); }

  void join(auto& plan, heads_call& call) const {
    detail::agree_on_heads("head_norm", call, shape_);
    call.transform.query_norm = plan.vector(weights_["q_norm.weight"], shape_.head_size);
    call.transform.key_norm = plan.vector(weights_["k_norm.weight"], shape_.head_size);
    call.transform.epsilon = epsilon_;
    call.transform.weight_offset = weight_offset_;
  }

 private:
  weights weights_;
  head_shape shape_;
  float epsilon_;
  float weight_offset_;
};

}  // namespace stagecraft
