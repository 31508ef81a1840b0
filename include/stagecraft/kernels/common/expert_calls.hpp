#pragma once

#include <algorithm>
#include <string_view>

#include "stagecraft/core/require.hpp"
#include "stagecraft/core/tensor.hpp"
#include "stagecraft/core/weight.hpp"
#include "stagecraft/kernels/common/functors.hpp"

namespace stagecraft {

/// One row of a tensor of routes, which is fp32: the indices of a token's experts, best first, and then
/// their shares of its result.
struct route_row {
  int count;
  float* experts;
  float* shares;

  STAGECRAFT_HOST_DEVICE route_row(const tensor& routes, int row)
      : count(routes.width / 2), experts(routes.row<float>(row)), shares(experts + count) {}

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int expert(int choice) const {
    return static_cast<int>(experts[choice]);
  }

  /// Takes the experts with the largest logits, and leaves those in `shares`. The lower index wins a tie, and
  /// the indices are valid even among NaNs.
  void choose(const float* logits, int candidates) const {
    for (int candidate = 0; candidate < candidates; ++candidate) {
      int place = std::min(candidate, count);
      for (; place > 0 && logits[candidate] > shares[place - 1]; --place) {
        if (place == count) continue;
        experts[place] = experts[place - 1];
        shares[place] = shares[place - 1];
      }
      if (place == count) continue;
      experts[place] = static_cast<float>(candidate);
      shares[place] = logits[candidate];
    }
  }
};

/// The routes of each row of fp32 logits. A share is the softmax over all experts or, if `renormalise`, over
/// those chosen.
struct route_call {
  static constexpr std::string_view kernel_name = "route";
  tensor input;
  bool renormalise = false;
  tensor output;
};

/// output = the sum, over a row's experts in order, of share * down(function(gate(input)) * up(input))
struct experts_call {
  static constexpr std::string_view kernel_name = "experts";
  /// Each expert's rows are padded to this, so that it starts a tile on every back end.
  static constexpr int row_multiple = 32;

  tensor input = {};
  tensor routes = {};
  int experts = 0;        ///< That this rank holds,
  int first_expert = 0;   ///< from this one on.
  int other_experts = 0;  ///< That other ranks hold. Routes to them add nothing.
  int width = 0;          ///< Of one expert's activations.
  activation function = {};
  weight_view gate_up = {};  ///< Paired: every expert's gate, then every expert's up.
  weight_view down = {};
  tensor activated = {};    ///< Scratch, with `width` elements for each of a row's experts.
  tensor results = {};      ///< Scratch, with `input.width` for each.
  void* sorting = nullptr;  ///< Scratch for the GPU; `gpu_layout` gives its size.
  tensor output = {};

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int first_gate_row(int expert) const {
    return expert * round_up(width, row_multiple);
  }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int first_down_row(int expert) const {
    return expert * round_up(input.width, row_multiple);
  }

  /// A choice's place among this rank's experts; negative if another holds it.
  [[nodiscard]] int held_expert(int row, int choice) const {
    const int expert = route_row(routes, row).expert(choice) - first_expert;
    return expert < experts ? expert : -1;
  }

  /// Throws if a route on the host names an expert that is not there.
  void check_routes(int rows) const {
    for (int row = 0; row < rows; ++row) {
      const route_row own(routes, row);
      for (int i = 0; i < own.count; ++i)
        require(own.experts[i] >= 0 && own.experts[i] < static_cast<float>(experts + other_experts),
                "experts: a route names expert {}, but there are {}", own.experts[i],
                experts + other_experts);
    }
  }
};

}  // namespace stagecraft
