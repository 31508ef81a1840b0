#pragma once

#include <cstring>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/cpu/step.hpp"

namespace stagecraft {
namespace cpu_kernels {

inline void look_up(const embedding_call& call, const step& on) {
  const packed_matrix table(call.table.data, call.table.columns, call.output.type);
  on.parallel_rows(on.batch.tokens, call.output.width, [&](carver& /*memory*/) {
    return [&](int token) {
      table.get_row(call.by_position ? on.batch.positions[token] : on.batch.id(token), call.output.width,
                    routines::address(call.output, token, 0));
    };
  });
}

inline void gather(const gather_call& call, const step& on) {
  for (int output = 0; output < on.batch.outputs; ++output) {
    std::memcpy(routines::address(call.output, output, 0),
                routines::address(call.input, on.batch.requests[output].token, 0),
                size_of(call.input.type) * call.input.width);
  }
}

}  // namespace cpu_kernels

inline auto kernel_for(cpu /*backend*/, const embedding_call& /*call*/) { return &cpu_kernels::look_up; }
inline auto kernel_for(cpu /*backend*/, const gather_call& /*call*/) { return &cpu_kernels::gather; }

}  // namespace stagecraft
