#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft::native_kernels {

/// Widens a piece of a checkpoint to fp32 and puts it in its place in a row-major weight.
inline void store_piece(const weight_piece& piece, const std::byte* bytes) {
  const auto store = [&]<class Stored>(const Stored* values) {
    float* const corner = &matrix_of(piece.target)(piece.first_row, piece.first_column);
    const std::int64_t line_step = piece.transposed ? 1 : piece.target.columns;
    const std::int64_t value_step = piece.transposed ? piece.target.columns : 1;
    for (int line = 0; line < piece.lines; ++line) {
      for (int i = 0; i < piece.line_length; ++i)
        corner[(line * line_step) + (i * value_step)] = static_cast<float>(*values++);
    }
  };
  if (piece.type == element_type::f32) store(reinterpret_cast<const float*>(bytes));
  if (piece.type == element_type::bf16) store(reinterpret_cast<const Eigen::bfloat16*>(bytes));
  if (piece.type == element_type::f16) store(reinterpret_cast<const Eigen::half*>(bytes));
}

}  // namespace stagecraft::native_kernels
