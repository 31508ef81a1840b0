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
  static constexpr int integer_piece_columns = 1024;
  static constexpr int decoded_row_bytes = 1024;  ///< Of a piece that several groups of rows share.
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
  int group_rows;
  coded_routine integers = nullptr;  ///< Null unless the inputs are rounded to 8 bits.

  linear_cuts(const linear_call<>& call, const step& on)
      : linear_cuts(call, on, on.batch.rows_of(call.input), on.threads()) {}

  /// For a linear that has only some of the step's rows and threads.
  linear_cuts(const linear_call<>& call, const step& on, int input_rows, int threads)
      : rows(input_rows), panels(ceil_div(call.weight.rows, panel_rows)), group_rows(on.math.group_rows) {
    const bool coded = call.weight.coding.format != nullptr;
    if (coded) choose_integers(call.weight, on.math);
    const int multiple = coded ? span_columns : chunk_columns;
    const int columns = round_up(call.weight.columns, chunk_columns);
    const int slab_elements = std::clamp(on.shared.cache_bytes / 2, 512 << 10, 1 << 20) /
                              (integers != nullptr ? 1 : static_cast<int>(size_of(on.math.operand)));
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
    block_rows = round_up(ceil_div(rows, static_cast<int>(count)), group_rows);
    slab_columns = whole ? columns : even_parts(columns, slab_elements / block_rows, multiple);
    piece_columns = even_parts(slab_columns, widest_piece(coded, on.math), multiple);
    // Small tasks balance best, but to take another thread's may mean packing its input, and with several
    // slabs every task does.
    const int thread_panels = blocks() * panels / threads;
    task_panels =
        whole ? std::clamp(thread_panels / (blocks() > 1 ? 2 : 8), 1, 8) : std::clamp(thread_panels, 1, 16);
  }

  [[nodiscard]] int blocks() const { return ceil_div(rows, block_rows); }
  [[nodiscard]] int block_tasks() const { return ceil_div(panels, task_panels); }

 private:
  void choose_integers(const weight_view& weight, const routines& math) {
    const weight_coding& coding = weight.coding;
    if (!coding.coarse_inputs || !coding.format->is_integer || math.integers.group_rows == 0) return;
    const bool tiled = math.integer_tiles.group_rows > 0 && rows > math.integers.group_rows &&
                       coding.group % cache_line == 0 &&
                       round_up(weight.columns, chunk_columns) % cache_line == 0;
    const integer_products& chosen = tiled ? math.integer_tiles : math.integers;
    integers = coding.format->bits == 8 ? chosen.bytes : chosen.nibbles;
    group_rows = chosen.group_rows;
  }

  [[nodiscard]] int widest_piece(bool coded, const routines& math) const {
    const bool streams = rows <= group_rows;
    if (!coded) return streams ? slab_columns : math.piece_columns;
    if (integers != nullptr) return streams ? slab_columns : linear_tuning::integer_piece_columns;
    if (rows == 1 && math.decodes_and_multiplies) return slab_columns;
    // Memory idles while a decoded piece is multiplied, unless that is brief.
    return streams ? span_columns
                   : linear_tuning::decoded_row_bytes / static_cast<int>(size_of(math.operand));
  }

  static int even_parts(int columns, int most, int multiple) {
    return round_up(ceil_div(columns, ceil_div(columns, most)), multiple);
  }
};

}  // namespace stagecraft::cpu_kernels
