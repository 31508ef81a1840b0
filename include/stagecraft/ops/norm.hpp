#pragma once

#include <utility>

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/kernels/cpu/norm.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/norm.cuh"
#endif

namespace stagecraft {

struct norm_options {
  bool bias = true;         ///< Whether a centred norm has one.
  float weight_offset = 0;  ///< Added to each weight, in fp32.
};

/// Normalises each row, in fp32, and multiplies it by `weight`. If `Centred` it subtracts the mean first and
/// adds `bias` last.
template <fixed_string Name, bool Centred, fixed_string In, fixed_string Out>
class row_norm : public tensor_op<Name, role::norm, Out, In> {
 public:
  row_norm(weights w, float epsilon, norm_options options = {})
      : weights_(std::move(w)), epsilon_(epsilon), options_(options) {}

  tensor lower(auto& plan, const tensor& input) const {
    const tensor output = plan.allocate_like(input);
    plan.launch(norm_call{input, settings(plan, input.width), output});
    return output;
  }

  void join(auto& plan, linear_call<>& call) const { call.norm = settings(plan, call.input.width); }

 private:
  norm_settings settings(auto& plan, int width) const {
    return {.weight = plan.vector(weights_["weight"], width),
            .bias = Centred && options_.bias ? plan.vector(weights_["bias"], width) : nullptr,
            .epsilon = epsilon_,
            .centred = Centred,
            .enabled = true,
            .weight_offset = options_.weight_offset};
  }

  weights weights_;
  float epsilon_;
  norm_options options_;
};

template <fixed_string In, fixed_string Out>
using rms_norm = row_norm<"rms_norm", false, In, Out>;

template <fixed_string In, fixed_string Out>
using layer_norm = row_norm<"layer_norm", true, In, Out>;

}  // namespace stagecraft
