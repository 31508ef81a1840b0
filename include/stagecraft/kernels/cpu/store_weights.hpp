#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "stagecraft/kernels/cpu/routines.hpp"

namespace stagecraft::cpu_kernels {

/// Puts `count` elements of one line of a piece, from element `first` on, in their places.
inline void store_run(const weight_piece& piece, element_type type, int line, int first, int count,
                      const std::byte* from) {
  const weight_view& target = piece.target;
  const packed_matrix matrix(target.data, target.columns, type);
  if (!piece.transposed)
    return matrix.set_row(stored_row(target, piece.first_row + line), piece.first_column + first, count,
                          from);
  const int column = piece.first_column + line;
  const int row = piece.first_row + first;
  if (target.layout == weight_layout::matrix) return matrix.set_column(column, row, count, from);
  for (int i = 0; i < count; ++i)
    matrix.set_column(column, stored_row(target, row + i), 1, from + (i * size_of(type)));
}

/// Copies 16 rows of `count` 32-bit words, a multiple of 16, into half a panel. It takes whole cache lines at
/// a time, which is several times faster than a row at a time.
inline void transpose_words(const std::byte* from, std::size_t row_bytes, int count, std::byte* to) {
  using words = std::uint32_t __attribute__((vector_size(16)));
  constexpr std::size_t word = sizeof(std::uint32_t);
  for (int line = 0; line < count; line += half_panel) {
    for (int row = 0; row < half_panel; row += 4) {
      for (int column = line; column < line + half_panel; column += 4) {
        const auto load = [&](int i) {
          words four;
          std::memcpy(&four, from + ((row + i) * row_bytes) + (column * word), sizeof(four));
          return four;
        };
        const auto store = [&](int i, words four) {
          std::memcpy(to + (((static_cast<std::size_t>(column + i) * panel_rows) + row) * word), &four,
                      sizeof(four));
        };
        const auto low = [](words a, words b) { return words{a[0], b[0], a[1], b[1]}; };
        const auto high = [](words a, words b) { return words{a[2], b[2], a[3], b[3]}; };
        const words even_low = low(load(0), load(2));
        const words odd_low = low(load(1), load(3));
        const words even_high = high(load(0), load(2));
        const words odd_high = high(load(1), load(3));
        store(0, low(even_low, odd_low));
        store(1, high(even_low, odd_low));
        store(2, low(even_high, odd_high));
        store(3, high(even_high, odd_high));
      }
    }
  }
}

/// Stores 16 lines of a piece at once, if they are half a panel as they are.
inline bool store_half_panel(const weight_piece& piece, element_type type, int line, const std::byte* bytes) {
  const weight_view& target = piece.target;
  if (target.layout == weight_layout::vector || piece.transposed || piece.type != type ||
      type == element_type::f16 || piece.line_length % chunk_columns != 0 || line + half_panel > piece.lines)
    return false;
  const int row = stored_row(target, piece.first_row + line);
  if (row % half_panel != 0 ||
      stored_row(target, piece.first_row + line + half_panel - 1) != row + half_panel - 1)
    return false;
  const std::size_t row_bytes = size_of(type) * piece.line_length;
  transpose_words(bytes + (line * row_bytes), row_bytes, piece.line_length / columns_together(type),
                  packed_matrix(target.data, target.columns, type).at(row, piece.first_column));
  return true;
}

/// Puts a piece of a checkpoint in its place in a weight, in the type that `math` is for.
inline void store_piece(const weight_piece& piece, const std::byte* bytes, const routines& math) {
  constexpr int batch = 1024;
  const element_type type = math.weights;
  const bool is_vector = piece.target.layout == weight_layout::vector;
  const int length = is_vector ? piece.lines * piece.line_length : piece.line_length;
  const int step = piece.type == type ? length : batch;
  std::array<float, batch> wide;
  std::array<std::byte, sizeof(wide)> converted;
  for (int line = 0; line < (is_vector ? 1 : piece.lines); ++line) {
    if (store_half_panel(piece, type, line, bytes)) {
      line += half_panel - 1;
      continue;
    }
    for (int first = 0; first < length; first += step) {
      const int count = std::min(step, length - first);
      const std::byte* from =
          bytes + (((static_cast<std::size_t>(line) * length) + first) * size_of(piece.type));
      if (piece.type != type) {
        math.widen(from, piece.type, count, wide.data());
        math.narrow(wide.data(), count, type, converted.data(), size_of(type) * chunk_columns);
        from = converted.data();
      }
      if (is_vector) {
        std::memcpy(static_cast<std::byte*>(piece.target.data) + ((piece.first_row + first) * size_of(type)),
                    from, count * size_of(type));
      } else {
        store_run(piece, type, line, first, count, from);
      }
    }
  }
}

}  // namespace stagecraft::cpu_kernels
