#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/kernels/cpu/linear.hpp"
#include "stagecraft/ops/linear_split.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/linear.cuh"
#endif

namespace stagecraft {

/// A child of a linear's weights, and its number of outputs.
struct projection {
  std::string_view name;
  int outputs = 0;
};

struct linear_options {
  bool bias = false;
  bool transposed = false;   ///< The checkpoint holds [inputs, outputs], as GPT-2's does.
  bool fp32_output = false;  ///< For logits.
  row_arrangement rows = {};
  linear_split split = {};

  [[nodiscard]] linear_options with(const linear_split& how) const {
    return {bias, transposed, fp32_output, rows, how};
  }
};

/// Multiplies each row by `weight` [outputs, inputs], summing in fp32. Several projections of one input are
/// stacked into one product, and their outputs lie side by side.
template <fixed_string In, fixed_string Out>
class linear : public tensor_op<"linear", role::linear, Out, In> {
 public:
  linear(const weights& w, int outputs, linear_options options = {}) : options_(options) {
    add_part(w, outputs);
  }
  linear(const weights& w, const std::vector<projection>& parts, linear_options options = {})
      : options_(options) {
    for (const projection& part : parts) add_part(w[part.name], part.outputs);
  }

  tensor lower(auto& plan, const tensor& input) const { return emit(plan, describe(plan, input)); }

  /// What follows needs the rows that the ranks' transfer makes.
  [[nodiscard]] bool stands_alone(const auto& plan) const {
    return options_.split.ends_in_transfer() && plan.share().splits_tensors();
  }

  linear_call<> describe(auto& /*plan*/, const tensor& input) const { return {.input = input}; }

  template <class Tail>
  tensor emit(auto& plan, linear_call<Tail> call) const {
    weight_request matrix{matrices_, call.input.width,
                          call.tail.paired ? weight_layout::paired_matrix : weight_layout::matrix,
                          options_.transposed};
    weight_request bias{options_.bias ? biases_ : std::vector<weight_part>()};
    if (plan.share().splits_tensors()) detail::split_linear(plan, options_.split, call.input, matrix, bias);
    const bool copies = plan.copies_input(matrix);
    call.weight = plan.weight(matrix, use_on(call.input));
    // The GPU's kernel that rounds an input takes a norm too.
    const bool takes_norm =
        copies ? plan.device().on_gpu && call.weight.coding.coarse_inputs : plan.kind().few_tokens;
    if (call.norm.enabled && (!takes_norm || call.input.width > plan.device().widest_fused_norm)) {
      const tensor normed = plan.allocate_like(call.input);
      plan.launch(norm_call{call.input, std::exchange(call.norm, {}), normed});
      call.input = normed;
    }
    if (copies) call.scratch = plan.allocate_like(call.input).data;
    if (!bias.parts.empty()) call.bias = plan.weight(bias).data;
    const tensor product{nullptr, call.weight.rows,
                         options_.fp32_output ? element_type::f32 : call.input.type, call.input.rows};
    call.output = plan.allocate(call.tail.output_width(product), product.rows, product.type);
    plan.launch(call);
    return call.output;
  }

 private:
  /// Logits for every token choose experts, and are too delicate to quantise.
  [[nodiscard]] weight_use use_on(const tensor& input) const {
    if (!options_.fp32_output) return weight_use::product;
    return input.rows == row_kind::outputs ? weight_use::head : weight_use::other;
  }

  void add_part(const weights& w, int outputs) {
    require(outputs > 0, "linear: {} has {} outputs", w.name(), outputs);
    matrices_.push_back({w["weight"].name(), outputs, options_.rows});
    biases_.push_back({w["bias"].name(), outputs, options_.rows});
    biases_.back().arrangement.unit_length = false;
  }

  std::vector<weight_part> matrices_;
  std::vector<weight_part> biases_;
  linear_options options_;
};

}  // namespace stagecraft
