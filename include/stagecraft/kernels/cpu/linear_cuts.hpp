#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/cpu/step.hpp"

namespace stagecraft::cpu_kernels {

/// Chosen on Zen 4 and on a Xeon with AMX, at the shapes of Qwen3-0.6B and Llama-3.2-1B.
struct linear_tuning {
  static constexpr int most_block_rows = 256;
  static constexpr int least_whole_rows = 128;  ///< If fewer fit in one slab, rows are cut into several.
  /// How far ahead weights that are used once are requested. Zen 4 reads 31 GB/s at 4096, and 21 at 8192.
  static constexpr int stream_bytes = 4096;
};

/// How a linear is cut. A task is a block of input rows times a few panels. It takes their columns in slabs,
/// whose packed input stays in the second-level cache, and a panel's slab in pieces, which stay in the first.
/// None of this changes a bit of the result.
struct linear_cuts {
  int rows;
  int panels;
  int block_rows;
  int task_panels;
  int slab_columns;
  int piece_columns;

  linear_cuts(const linear_call<>& call, const step& on)
      : linear_cuts(call, on, on.batch.rows_of(call.input), on.threads()) {}

  /// For a linear that has only some of the step's rows and threads.
  linear_cuts(const linear_call<>& call, const step& on, int input_rows, int threads)
      : rows(input_rows), panels(ceil_div(call.weight.rows, panel_rows)) {
    const int columns = round_up(call.weight.columns, chunk_columns);
    const int slab_elements = std::clamp(on.shared.cache_bytes / 2, 512 << 10, 1 << 20) /
                              static_cast<int>(size_of(on.math.operand));
    const int fitting = std::max(1, slab_elements / columns);
    const bool whole = call.norm.enabled || fitting >= std::min(rows, linear_tuning::least_whole_rows);
    // A thread reads the least when its share of the output is square. It waits longer for input that it
    // packs all at once than for weights, so it then takes fewer rows.
    const double square = std::sqrt(1.0 * rows * call.weight.rows / threads);
    const int wanted =
        std::clamp(static_cast<int>(whole ? 0.75 * square : square), 64, linear_tuning::most_block_rows);
    unsigned count = ceil_div(rows, whole ? std::min(wanted, fitting) : wanted);
    // Then, with the usual numbers of threads, none has to pack two blocks.
    if (static_cast<int>(count) < threads) count = std::bit_ceil(count);
    block_rows = round_up(ceil_div(rows, static_cast<int>(count)), on.math.group_rows);
    slab_columns = whole ? columns : even_parts(columns, slab_elements / block_rows);
    piece_columns =
        rows <= on.math.group_rows ? slab_columns : even_parts(slab_columns, on.math.piece_columns);
    // Small tasks balance best, but to take another thread's may mean packing its input, and with several
    // slabs every task does.
    const int thread_panels = blocks() * panels / threads;
    task_panels =
        whole ? std::clamp(thread_panels / (blocks() > 1 ? 2 : 8), 1, 8) : std::clamp(thread_panels, 1, 16);
  }

  [[nodiscard]] int blocks() const { return ceil_div(rows, block_rows); }
  [[nodiscard]] int block_tasks() const { return ceil_div(panels, task_panels); }

 private:
  static int even_parts(int columns, int most) {
    return round_up(ceil_div(columns, ceil_div(columns, most)), chunk_columns);
  }
};

}  // namespace stagecraft::cpu_kernels
