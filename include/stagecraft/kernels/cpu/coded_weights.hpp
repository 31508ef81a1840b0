#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>

#include "stagecraft/core/formats.hpp"
#include "stagecraft/kernels/cpu/linear_cuts.hpp"

namespace stagecraft::cpu_kernels {

inline level_kind level_kind_of(const weight_format& format) {
  if (format.bits == 4) return format.is_integer ? level_kind::nibble : level_kind::nibble_table;
  if (format.is_integer) return level_kind::byte;
  return format.name == fp8_format::name ? level_kind::e4m3 : level_kind::byte_table;
}

/// One thread's ways to multiply by pieces of a coded weight. It is empty for a plain one.
class coded_weights {
 public:
  coded_weights(const weight_view& weight, const linear_cuts& cuts, const routines& math, carver& memory)
      : format_(weight.coding.format), math_(math), integers_(cuts.integers) {
    if (format_ == nullptr) return;
    matrix_ = coded_matrix(weight);
    kind_ = level_kind_of(*format_);
    if (integers_ != nullptr) {
      input_ = {nullptr, nullptr, round_up(cuts.slab_columns, span_columns), cuts.group_rows, matrix_.run};
      input_.data = memory.take<std::byte>(input_.bytes(cuts.block_rows));
      input_.runs = memory.take<input_run>(input_.bytes(cuts.block_rows) / matrix_.run);
    } else {
      levels_ = memory.take(std::size_t{1} << matrix_.bits);
      if (cuts.rows > 1 || !math.decodes_and_multiplies)
        decoded_ = memory.take<std::byte>(size_of(math.operand) * panel_rows * cuts.piece_columns);
    }
  }

  explicit operator bool() const { return format_ != nullptr; }
  [[nodiscard]] const coded_matrix& matrix() const { return matrix_; }

  /// Takes one row of a slab for `multiply_integers`.
  void coarsen(const float* values, int count, int row) const {
    math_.coarsen(values, count, input_.from(row));
  }

  /// Every group of `rows` times a piece. The groups share the work of prefetching `job.ahead`, and each
  /// calls `between` first.
  void multiply_integers(product job, int rows, int panel, int column, int slab, const auto& between) const {
    coded_piece piece = piece_at(panel, column);
    const unsigned sharing = std::bit_floor<unsigned>(ceil_div(rows, input_.group_rows));
    const int share = (matrix_.at(panel, column + job.columns) - job.weights) / sharing;
    piece.ahead_shift = std::countr_zero(sharing);
    piece.input = input_.from(0, column - slab);
    const int group_runs = input_.columns / input_.run * input_.group_rows;
    for (unsigned group = 1; rows > 0; rows -= input_.group_rows, ++group) {
      job.rows = std::min(rows, input_.group_rows);
      between();
      integers_(job, piece);
      if (group < sharing) job.ahead += share;
      job.sums += input_.group_rows * job.row_stride;
      piece.input.data += input_.columns * input_.group_rows;
      piece.input.runs += group_runs;
    }
  }

  /// One row of `packed_rows` times a piece.
  void multiply_row(const product& job, int panel, int column) { run_decoder(job, piece_at(panel, column)); }

  /// A piece as a plain panel of the operands' type, which lasts until the next call.
  const std::byte* decode(const product& job, int panel, int column) {
    coded_piece piece = piece_at(panel, column);
    piece.decoded = decoded_;
    run_decoder(job, piece);
    return decoded_;
  }

 private:
  [[nodiscard]] coded_piece piece_at(int panel, int column) const {
    return {.matrix = &matrix_,
            .header = matrix_.header_of(panel, column),
            .left = round_up(column, matrix_.group) - column,
            .levels = levels_};
  }

  void run_decoder(const product& job, const coded_piece& piece) {
    if (kind_ >= level_kind::byte_table && !std::exchange(has_levels_, true)) {
      for (unsigned code = 0; code < 1U << matrix_.bits; ++code) levels_[code] = format_->level(code);
    }
    math_.decode[static_cast<int>(kind_)](job, piece);
  }

  const weight_format* format_;
  const routines& math_;
  coded_routine integers_;
  coded_matrix matrix_;
  level_kind kind_ = level_kind::byte;
  coarse_rows input_;
  float* levels_ = nullptr;
  bool has_levels_ = false;
  std::byte* decoded_ = nullptr;
};

}  // namespace stagecraft::cpu_kernels
