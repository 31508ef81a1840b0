#pragma once

#include <cstring>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/cpu/step.hpp"
#include "stagecraft/kernels/cpu/store_codes.hpp"

namespace stagecraft {
namespace cpu_kernels {

inline void write_zeros(const tensor& output, int token) {
  std::memset(routines::address(output, token, 0), 0, size_of(output.type) * output.width);
}

inline void look_up_coded(const embedding_call& call, const step& on) {
  const coded_matrix table(call.table);
  const coded_rows shape = call.table.coding.shape(1, call.table.columns);
  on.parallel_rows(on.batch.tokens, shape.columns, [&](carver& memory) {
    return [&, room = memory.take<std::byte>(shape.bytes()), values = memory.take(shape.columns)](int token) {
      const int row = call.row_of(on.batch, token);
      if (row < 0) return write_zeros(call.output, token);
      const coded_rows codes = shape.placed_at(room);
      load_coded_row(table, row, codes, on.math);
      decode_row(*call.table.coding.format, codes, 0, values);
      on.math.store(values, call.output.width, call.output, token, 0);
    };
  });
}

inline void look_up(const embedding_call& call, const step& on) {
  if (call.table.coding.format != nullptr) return look_up_coded(call, on);
  const packed_matrix table(call.table.data, call.table.columns, call.output.type);
  on.parallel_rows(on.batch.tokens, call.output.width, [&](carver& /*memory*/) {
    return [&](int token) {
      const int row = call.row_of(on.batch, token);
      if (row < 0) return write_zeros(call.output, token);
      table.get_row(row, call.output.width, routines::address(call.output, token, 0));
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
