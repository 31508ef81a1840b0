#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cpu/experts.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/experts.cuh"
#endif

namespace stagecraft {

/// Chooses each row's `chosen` experts from its fp32 logits. Its output is described by `route_row`.
template <fixed_string Logits, fixed_string Out>
class route : public tensor_op<"route", role::alone, Out, Logits> {
 public:
  /// A share is the softmax over all experts or, if `renormalise`, over those chosen.
  route(int chosen, bool renormalise) : chosen_(chosen), renormalise_(renormalise) {}

  tensor lower(auto& plan, const tensor& logits) const {
    require(logits.type == element_type::f32, "route: \"{}\" must come from a linear with fp32_output",
            Logits.view());
    require_between("route: the number of experts for each token", chosen_, 1, logits.width);
    const tensor routes = plan.allocate(2 * chosen_, logits.rows, element_type::f32);
    plan.launch(route_call{logits, renormalise_, routes});
    return routes;
  }

 private:
  int chosen_;
  bool renormalise_;
};

/// The children of each expert's weights.
struct expert_names {
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
};

/// Passes each row through the gated MLPs that its routes name, and adds their results by their shares.
template <fixed_string In, fixed_string Routes, fixed_string Out>
class experts : public tensor_op<"experts", role::alone, Out, In, Routes> {
 public:
  /// Expert `i` has the weights `w[i]`, and `width` activations.
  experts(weights w, int count, int width, activation function, expert_names names = {})
      : weights_(std::move(w)), count_(count), width_(width), function_(function), names_(std::move(names)) {}

  tensor lower(auto& plan, const tensor& input, const tensor& routes) const {
    const int chosen = routes.width / 2;
    require(routes.type == element_type::f32 && routes.rows == input.rows && chosen > 0 && chosen <= count_,
            "experts: \"{}\" must come from route, with a row for each of \"{}\"", Routes.view(), In.view());
    require_between("experts: the width", width_, 1, most_rows);
    require_between("experts: their number times their width",
                    std::int64_t{count_} * (width_ > input.width ? width_ : input.width), 1, most_rows);
    weight_request gate_up{{}, input.width, weight_layout::paired_matrix, false, experts_call::row_multiple};
    weight_request down{{}, width_, weight_layout::matrix, false, experts_call::row_multiple};
    const model_share& share = plan.share();
    const row_range held =
        share.whole_experts ? share.slice(count_, weights_.name(), "experts") : row_range{0, count_};
    const row_range own =
        share.whole_experts ? row_range{0, width_} : share.slice(width_, weights_.name(), "activations each");
    add_parts(gate_up, names_.gate, held, width_);
    add_parts(gate_up, names_.up, held, width_);
    add_parts(down, names_.down, held, input.width);
    if (share.splits_tensors()) {
      for (weight_part& part : gate_up.parts) part.keep({own});
      down.keep_columns(own, width_);
      plan.sum_over_ranks();
    }
    plan.reads_part_of_weights(1.0 * chosen / count_);
    const tensor output = plan.allocate_like(input);
    plan.launch(experts_call{.input = input,
                             .routes = routes,
                             .experts = held.count,
                             .first_expert = held.first,
                             .other_experts = count_ - held.count,
                             .width = own.count,
                             .function = function_,
                             .gate_up = plan.weight(gate_up, weight_use::product),
                             .down = plan.weight(down, weight_use::product),
                             .activated = plan.allocate(chosen * own.count, input.rows, input.type),
                             .results = plan.allocate(chosen * input.width, input.rows, input.type),
                             .sorting = plan.device().on_gpu ? plan.scratch(gpu_layout::sorting_bytes(
                                                                   plan.limits().tokens * chosen, count_))
                                                             : nullptr,
                             .output = output});
    return output;
  }

 private:
  static constexpr int most_rows = 1 << 24;

  void add_parts(weight_request& request, std::string_view child, row_range held, int rows) const {
    for (int i = held.first; i < held.first + held.count; ++i)
      request.parts.push_back({weights_[i][child]["weight"].name(), rows});
  }

  weights weights_;
  int count_;
  int width_;
  activation function_;
  expert_names names_;
};

}  // namespace stagecraft
