#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <utility>

#include "stagecraft/kernels/cpu/coded_weights.hpp"
#include "stagecraft/kernels/cpu/linear_cuts.hpp"
#include "stagecraft/kernels/cpu/lookahead.hpp"
#include "stagecraft/kernels/cpu/map.hpp"
#include "stagecraft/kernels/cpu/norm.hpp"

namespace stagecraft {
namespace cpu_kernels {

/// One thread's part in a linear. It packs the input for itself, so threads never wait for one another.
class linear_worker {
 public:
  linear_worker(const linear_call<>& call, const row_epilogue& finish, const linear_cuts& cuts,
                const routines& math, carver& memory)
      : call_(call),
        finish_(finish),
        cuts_(cuts),
        math_(math),
        weights_(call.weight.data, call.weight.columns, math.weights),
        coded_(call.weight, cuts, math, memory),
        input_{nullptr, cuts.slab_columns, math.group_rows, math.operand},
        normalise_(call.norm, call.input.width, math.weights, memory),
        panel_outputs_(finish.paired ? half_panel : panel_rows),
        partners_at_(round_up(cuts.task_panels * panel_outputs_, chunk_columns)),
        // An odd number of cache lines, or the rows would compete for a few cache sets.
        stride_(((finish.paired ? 2 : 1) * partners_at_) + half_panel),
        row_(memory.take(std::max(cuts.slab_columns, stride_))),
        bias_(memory.take(stride_)),
        sums_(memory.take(static_cast<std::size_t>(cuts.block_rows) * stride_)) {
    if (cuts.integers == nullptr) input_.data = memory.take<std::byte>(input_.bytes(cuts.block_rows));
  }

  void operator()(int task) {
    const int first_row = task / cuts_.block_tasks() * cuts_.block_rows;
    const int rows = std::min(cuts_.block_rows, cuts_.rows - first_row);
    const int first_panel = task % cuts_.block_tasks() * cuts_.task_panels;
    const int end_panel = std::min(first_panel + cuts_.task_panels, cuts_.panels);
    if (packed_.first != first_row) {
      const std::byte* start = weights_at(first_panel, 0);
      prefetch(start, linear_tuning::stream_bytes / cache_line);
    }
    const int first = first_panel * panel_outputs_;
    const int count = std::min(end_panel * panel_outputs_, call_.output.width) - first;
    const int products = (end_panel - first_panel) * ceil_div(cuts_.slab_columns, cuts_.piece_columns) *
                         ceil_div(rows, cuts_.group_rows);
    if (cuts_.integers != nullptr) std::fill_n(sums_, round_up(rows, cuts_.group_rows) * stride_, 0.0F);
    for (int slab = 0; slab < weights_.columns; slab += cuts_.slab_columns) {
      if (packed_ != std::pair(first_row, slab)) pack(first_row, rows, slab);
      reads_ = {};
      writes_ = {};
      if (const int next = slab + cuts_.slab_columns; next < weights_.columns) {
        reads_ = lookahead(call_.input, first_row, rows, next, slab_width(next), products, false);
      } else {
        writes_ = lookahead(call_.output, first_row, rows, first, count, products, true);
        if (finish_.residual().width > 0)
          reads_ = lookahead(finish_.residual(), first_row, rows, first, count, products, false);
      }
      multiply_slab(rows, first_panel, end_panel, slab);
    }
    finish_rows(first_row, rows, first, count);
  }

 private:
  [[nodiscard]] int slab_width(int slab) const {
    return std::min(cuts_.slab_columns, call_.input.width - slab);
  }

  [[nodiscard]] const std::byte* weights_at(int panel, int column) const {
    return coded_ ? coded_.matrix().at(panel, column) : weights_.at(panel * panel_rows, column);
  }

  void pack(int first_row, int rows, int slab) {
    packed_ = {first_row, slab};
    const tensor& input = call_.input;
    const int count = slab_width(slab);
    if (!call_.norm.enabled && input.type == element_type::bf16 && input_.type == input.type &&
        count % chunk_columns == 0 && cuts_.integers == nullptr)
      return copy_groups(first_row, rows, slab);
    for (int row = 0; row < rows; ++row) {
      math_.load(input, first_row + row, slab, count, row_);
      normalise_(math_, row_);
      if (cuts_.integers != nullptr) {
        coded_.coarsen(row_, round_up(count, chunk_columns), row);
      } else {
        math_.narrow(row_, round_up(count, chunk_columns), input_.type, input_.at(row),
                     input_.chunk_stride());
      }
    }
  }

  /// Writes in the order of the packed rows, while it requests the next group in the order of the input.
  void copy_groups(int first_row, int rows, int slab) const {
    const int count = slab_width(slab);
    const int group = math_.group_rows;
    const std::size_t stride = size_of(input_.type) * call_.input.width;
    for (int first = 0; first < rows; first += group) {
      const int members = std::min(group, rows - first);
      if (first == 0) lookahead(call_.input, first_row, members, slab, count, 1, false).advance();
      lookahead next(call_.input, first_row + first + members, std::min(group, rows - first - members), slab,
                     count, count / chunk_columns, false);
      const std::byte* from = routines::address(call_.input, first_row + first, slab);
      std::byte* to = input_.at(first);
      for (int column = 0; column < count;
           column += chunk_columns, from += cache_line, to += group * cache_line) {
        next.advance();
        for (int row = 0; row < members; ++row)
          std::memcpy(to + (row * cache_line), from + (row * stride), cache_line);
      }
    }
  }

  void multiply_slab(int rows, int first_panel, int end_panel, int slab) {
    const int end = std::min(slab + cuts_.slab_columns, weights_.columns);
    for (int panel = first_panel; panel < end_panel; ++panel) {
      for (int column = slab; column < end; column += cuts_.piece_columns) {
        product job{.weights = weights_at(panel, column),
                    .columns = std::min(cuts_.piece_columns, end - column),
                    .sums = sums_ + ((panel - first_panel) * panel_outputs_),
                    .row_stride = stride_,
                    .half_stride = finish_.paired ? partners_at_ : half_panel,
                    .resume = column > 0};
        if (rows <= cuts_.group_rows) {
          job.ahead = job.weights + linear_tuning::stream_bytes;
        } else if (column + job.columns < end) {
          job.ahead = weights_at(panel, column + job.columns);
        } else if (panel + 1 < end_panel) {
          job.ahead = weights_at(panel + 1, slab);
        } else {
          job.ahead = end < weights_.columns ? weights_at(first_panel, end) : weights_at(end_panel, 0);
        }
        if (coded_) {
          multiply_coded(job, rows, panel, column, slab);
        } else {
          multiply_piece(math_.multiply, job, rows, column - slab, math_.chunk_lines());
        }
      }
    }
  }

  void multiply_coded(product job, int rows, int panel, int column, int slab) {
    if (cuts_.integers != nullptr)
      return coded_.multiply_integers(job, rows, panel, column, slab, [&] { look_ahead(); });
    if (rows == 1 && math_.decodes_and_multiplies) {
      look_ahead();
      job.input = input_.at(0, column - slab);
      return coded_.multiply_row(job, panel, column);
    }
    const int bytes = weights_at(panel, column + job.columns) - job.weights;
    const int lines =
        rows <= cuts_.group_rows ? 0 : ceil_div(bytes, job.columns / chunk_columns * cache_line);
    job.weights = coded_.decode(job, panel, column);
    multiply_piece(math_.multiply_decoded, job, rows, column - slab, lines);
  }

  void look_ahead() {
    reads_.advance();
    writes_.advance();
  }

  /// The groups share the work of prefetching the next piece, which has `lines` for each chunk.
  void multiply_piece(void (*multiply)(const product&), product job, int rows, int slab_column, int lines) {
    const int share = ceil_div(lines, ceil_div(rows, math_.group_rows));
    const std::size_t group_bytes = input_.bytes(1);
    job.input = input_.at(0, slab_column);
    for (; rows > 0; rows -= math_.group_rows) {
      job.rows = std::min(rows, math_.group_rows);
      job.ahead_lines = std::min(share, lines);
      look_ahead();
      multiply(job);
      lines -= job.ahead_lines;
      job.ahead += job.ahead_lines * (job.columns / chunk_columns) * cache_line;
      job.input += group_bytes;
      job.sums += math_.group_rows * stride_;
    }
  }

  void finish_rows(int first_row, int rows, int first, int count) const {
    if (call_.bias != nullptr) {
      const tensor bias{const_cast<void*>(call_.bias), call_.output.width, math_.weights};
      math_.load(bias, 0, first, count, bias_);
      if (finish_.paired) math_.load(bias, 1, first, count, bias_ + partners_at_);
    }
    for (int row = 0; row < rows; ++row) {
      float* values = sums_ + (row * stride_);
      if (call_.bias != nullptr)
        math_.add(values, bias_, (finish_.paired ? partners_at_ : 0) + count, element_type::f32);
      finish_(math_, values, values + partners_at_, row_, first_row + row, first, count);
    }
  }

  const linear_call<>& call_;
  const row_epilogue& finish_;
  const linear_cuts& cuts_;
  const routines& math_;
  packed_matrix weights_;
  coded_weights coded_;
  packed_rows input_;
  row_normaliser normalise_;
  int panel_outputs_;
  int partners_at_;  ///< In a row of sums.
  int stride_;
  float* row_;
  float* bias_;
  float* sums_;
  lookahead reads_;
  lookahead writes_;
  std::pair<int, int> packed_{-1, -1};  ///< The first row and column of `input_`.
};

/// The input with its columns in the weight's order.
inline tensor reorder_input(const linear_call<>& call, const step& on) {
  const tensor& input = call.input;
  const tensor reordered{call.scratch, input.width, input.type, input.rows};
  on.parallel_rows(on.batch.rows_of(input), input.width, [&](carver& memory) {
    return [&, values = memory.take(input.width), moved = memory.take(input.width)](int row) {
      on.math.load(input, row, 0, input.width, values);
      for (int i = 0; i < input.width; ++i) moved[i] = values[static_cast<int>(call.weight.order[i])];
      on.math.store(moved, input.width, reordered, row, 0);
    };
  });
  return reordered;
}

inline void multiply_rows(linear_call<> call, const row_epilogue& finish, const step& on) {
  if (call.weight.order != nullptr) call.input = reorder_input(call, on);
  const linear_cuts cuts(call, on);
  on.parallel(cuts.blocks() * cuts.block_tasks(),
              [&](carver& memory) { return linear_worker(call, finish, cuts, on.math, memory); });
}

}  // namespace cpu_kernels

template <class Tail>
auto kernel_for(cpu /*backend*/, const linear_call<Tail>& /*call*/) {
  return [](const linear_call<Tail>& call, const cpu::step& on) {
    cpu_kernels::multiply_rows(call.with(epilogue<>{}), cpu_kernels::row_epilogue(call.tail, call.output),
                               on);
  };
}

}  // namespace stagecraft
