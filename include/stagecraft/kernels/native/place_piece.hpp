#pragma once

#include <cstdint>

#include "stagecraft/core/weight.hpp"

namespace stagecraft::native_kernels {

/// Puts a piece of a checkpoint in its place in a row-major fp32 weight.
template <class Stored>
void place_piece(const weight_piece& piece, const Stored* values) {
  const std::int64_t columns = piece.target.columns;
  float* const corner =
      static_cast<float*>(piece.target.data) + (piece.first_row * columns) + piece.first_column;
  const std::int64_t line_step = piece.transposed ? 1 : columns;
  const std::int64_t value_step = piece.transposed ? columns : 1;
  for (int line = 0; line < piece.lines; ++line) {
    for (int i = 0; i < piece.line_length; ++i)
      corner[(line * line_step) + (i * value_step)] = static_cast<float>(*values++);
  }
}

}  // namespace stagecraft::native_kernels
