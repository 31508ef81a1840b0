#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/weight.hpp"

/// How the CPU lays out matrices, the same for every instruction set. A page of one head's keys is such a
/// matrix with a row for each token, and a page of its values is one with a column for each.
namespace stagecraft::cpu_kernels {

inline constexpr int cache_line = 64;

/// A matrix is padded with zeros to whole panels of rows, and whole chunks of columns.
inline constexpr int panel_rows = 32;
inline constexpr int half_panel = panel_rows / 2;
inline constexpr int chunk_columns = 32;

/// How many columns of a row are neighbours: bf16 instructions multiply two at once.
constexpr int columns_together(element_type type) { return type == element_type::bf16 ? 2 : 1; }

/// A matrix of [panel][column][row], or in bf16 of [panel][pair of columns][row][2]. So a vector holds one
/// column of several rows, and each of its lanes sums one output from the first column to the last.
struct packed_matrix {
  std::byte* data;
  int columns;  ///< With padding.
  element_type type;

  packed_matrix(void* start, int width, element_type stored)
      : data(static_cast<std::byte*>(start)), columns(round_up(width, chunk_columns)), type(stored) {}

  [[nodiscard]] std::byte* at(int row, int column) const {
    const int within = column & (columns_together(type) - 1);
    const std::int64_t first = (static_cast<std::int64_t>(row / panel_rows) * columns) + column - within;
    return data +
           (((first * panel_rows) + (row % panel_rows * columns_together(type)) + within) * size_of(type));
  }

  // These copy `count` elements to or from a plain array. Along a row, `first` must be even.

  void set_row(int row, int first, int count, const std::byte* from) const {
    copy_row(at(row, first), panel_rows, from, 1, count);
  }
  void get_row(int row, int count, std::byte* to) const { copy_row(to, 1, at(row, 0), panel_rows, count); }

  void set_column(int column, int first, int count, const std::byte* from) const {
    for (int row = first; row < first + count;) {
      const int run = std::min(first + count - row, panel_rows - (row % panel_rows));
      copy(size_of(type), at(row, column), columns_together(type), from, 1, run);
      from += run * size_of(type);
      row += run;
    }
  }

  /// Zeros the first `rows` rows from `column` up to the next start of a chunk.
  void clear_rest_of_chunk(int column, int rows) const {
    const int paired = round_up(column, columns_together(type));
    const int left = round_up(column, chunk_columns) - paired;
    for (int row = 0; row < rows; row += panel_rows) {
      constexpr std::byte zero[sizeof(float)] = {};
      if (paired != column) copy(size_of(type), at(row, column), columns_together(type), zero, 0, panel_rows);
      std::memset(at(row, paired), 0, size_of(type) * panel_rows * left);
    }
  }

 private:
  template <std::size_t Bytes>
  static void copy(std::byte* to, std::size_t to_step, const std::byte* from, std::size_t from_step,
                   int count) {
    for (int i = 0; i < count; ++i)
      std::memcpy(to + (i * to_step * Bytes), from + (i * from_step * Bytes), Bytes);
  }

  /// The steps count units of `bytes`, which is 2 or 4.
  static void copy(std::size_t bytes, std::byte* to, int to_step, const std::byte* from, int from_step,
                   int count) {
    if (bytes == 2) return copy<2>(to, to_step, from, from_step, count);
    copy<4>(to, to_step, from, from_step, count);
  }

  void copy_row(std::byte* to, int to_step, const std::byte* from, int from_step, int count) const {
    const std::size_t bytes = size_of(type) * columns_together(type);
    const int whole = count / columns_together(type);
    copy(bytes, to, to_step, from, from_step, whole);
    if (count % columns_together(type) != 0)
      std::memcpy(to + (bytes * whole * to_step), from + (bytes * whole * from_step), 2);
  }
};

/// Where a weight's row is stored. Before a pair-wise op, a panel holds 16 rows of each half.
inline int stored_row(const weight_view& weight, int row) {
  if (weight.layout != weight_layout::paired_matrix) return row;
  const int half = row >= weight.rows / 2 ? 1 : 0;
  const int pair = row - (half * (weight.rows / 2));
  return (pair / half_panel * panel_rows) + (half * half_panel) + (pair % half_panel);
}

/// The other operand of a product: rows of activations, as [group of rows][chunk][row][column].
struct packed_rows {
  std::byte* data;
  int columns;  ///< With padding.
  int group_rows;
  element_type type;

  [[nodiscard]] std::size_t chunk_stride() const { return size_of(type) * chunk_columns * group_rows; }
  [[nodiscard]] std::size_t bytes(int rows) const {
    return size_of(type) * columns * round_up(rows, group_rows);
  }

  /// `column` starts a chunk.
  [[nodiscard]] std::byte* at(int row, int column = 0) const {
    const std::size_t within = row % group_rows;
    return data +
           ((((row - within) * columns) + (within * chunk_columns) + (column * group_rows)) * size_of(type));
  }
};

}  // namespace stagecraft::cpu_kernels
