#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>

#include "stagecraft/kernels/cpu/layout.hpp"

/// How the CPU lays out quantised matrices, and the inputs that it rounds to 8 bits for them.
namespace stagecraft::cpu_kernels {

/// A product takes a coded panel in runs of columns, which share their scales and lie within one span.
inline constexpr int span_columns = 128;
inline constexpr int word_bytes = 4;
inline constexpr int panel_word_bytes = word_bytes * panel_rows;  ///< A word of each row.

/// A matrix of [panel][group], where a group is a header of its rows' scales, then of their zeros if it has
/// any, and then codes as [word][row]. A word's bytes are four columns, or with 4 bits their low halves are,
/// and their high halves are the next four. So a lane still has one row, and a panel is one stream of bytes.
struct coded_matrix {
  std::byte* data = nullptr;
  int bits = 0;
  int group = 0;
  int run = 0;  ///< The columns of each run but a row's last.
  element_type scale_type = element_type::f32;
  int zeros_at = 0;     ///< In a header; 0 if it has none,
  int common_zero = 0;  ///< and this is every group's.
  int header_bytes = 0;
  std::size_t panel_bytes = 0;

  coded_matrix() = default;
  explicit coded_matrix(const weight_view& weight)
      : data(static_cast<std::byte*>(weight.data)),
        bits(weight.coding.format->bits),
        group(weight.coding.group > 0 ? weight.coding.group : round_up(weight.columns, span_columns)),
        run(std::gcd(group, span_columns)),
        scale_type(weight.coding.scale_type),
        zeros_at(weight.coding.has_zeros ? scale_bytes() : 0),
        common_zero(weight.coding.format->is_integer ? 1 << (bits - 1) : 0),
        header_bytes(scale_bytes() + (zeros_at > 0 ? panel_rows : 0)),
        panel_bytes(offset_of(round_up(weight.columns, chunk_columns))) {}

  static std::size_t bytes(const weight_view& weight) {
    return coded_matrix(weight).panel_bytes * ceil_div(weight.rows, panel_rows);
  }

  /// Of one panel.
  [[nodiscard]] int code_bytes(int columns) const { return columns * bits * (panel_rows / 8); }
  [[nodiscard]] int offset_of(int column) const {
    return (ceil_div(column, group) * header_bytes) + code_bytes(column);
  }

  /// Where a panel's stream goes on at a chunk: with a header, if the chunk starts a group.
  [[nodiscard]] std::byte* at(int panel, int column) const {
    return data + (panel * panel_bytes) + offset_of(column);
  }
  [[nodiscard]] std::byte* header_of(int panel, int column) const {
    return at(panel, column / group * group);
  }

 private:
  [[nodiscard]] int scale_bytes() const { return static_cast<int>(size_of(scale_type)) * panel_rows; }
};

/// What a run of one row's 8-bit inputs shares.
struct input_run {
  float scale;
  std::uint32_t minus_sum;  ///< Of its integers, in the low 16 bits.
};

/// Rows of 8-bit inputs as [group of rows][span][row][column], and their runs as [group of rows][run][row].
struct coarse_rows {
  std::byte* data = nullptr;
  input_run* runs = nullptr;
  int columns = 0;  ///< Whole spans.
  int group_rows = 0;
  int run = 0;

  [[nodiscard]] std::size_t bytes(int rows) const {
    return std::size_t{1} * columns * round_up(rows, group_rows);
  }

  /// These rows from `row` on, and from `column`, which starts a span.
  [[nodiscard]] coarse_rows from(int row, int column = 0) const {
    const int within = row % group_rows;
    const int first = ((row - within) * columns) + (column * group_rows);
    return {data + first + (within * span_columns), runs + (first / run) + within, columns, group_rows, run};
  }
  /// Of the first row.
  [[nodiscard]] std::byte* at(unsigned column) const {
    return data + (column / span_columns * span_columns * group_rows) + (column % span_columns);
  }
};

}  // namespace stagecraft::cpu_kernels
