#pragma once

#include <cmath>

#include "stagecraft/kernels/common/expert_calls.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {
namespace native_kernels {

inline void route_rows(const route_call& call, const step& on) {
  for (int row = 0; row < on.batch.rows_of(call.input); ++row) {
    const route_row routes(call.output, row);
    const float* logits = call.input.row<float>(row);
    routes.choose(logits, call.input.width);
    const float largest = routes.shares[0];
    const float* rivals = call.renormalise ? routes.shares : logits;
    float total = 0;
    for (int i = 0; i < (call.renormalise ? routes.count : call.input.width); ++i)
      total += std::exp(rivals[i] - largest);
    for (int i = 0; i < routes.count; ++i) routes.shares[i] = std::exp(routes.shares[i] - largest) / total;
  }
}

inline void apply_experts(const experts_call& call, const step& on) {
  const int rows = on.batch.rows_of(call.input);
  call.check_routes(rows);
  on.parallel_for(rows, [&](int row) {
    const route_row routes(call.routes, row);
    const vector_view input = row_of(call.input, row);
    vector_view activated(call.activated.row<float>(row), call.width);
    vector_view output = row_of(call.output, row);
    output.setZero();
    for (int choice = 0; choice < routes.count; ++choice) {
      const int expert = call.held_expert(row, choice);
      if (expert < 0) continue;
      const int gate = call.first_gate_row(expert);
      const int up = gate + (call.gate_up.rows / 2);
      const int down = call.first_down_row(expert);
      for (int i = 0; i < call.width; ++i) {
        activated[i] = call.function(matrix_of(call.gate_up).row(gate + i).dot(input)) *
                       matrix_of(call.gate_up).row(up + i).dot(input);
      }
      for (int i = 0; i < call.output.width; ++i)
        output[i] += routes.shares[choice] * matrix_of(call.down).row(down + i).dot(activated);
    }
  });
}

}  // namespace native_kernels

inline auto kernel_for(native /*backend*/, const route_call& /*call*/) { return &native_kernels::route_rows; }
inline auto kernel_for(native /*backend*/, const experts_call& /*call*/) {
  return &native_kernels::apply_experts;
}

}  // namespace stagecraft
