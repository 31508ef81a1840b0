#pragma once

#include <cstddef>
#include <limits>
#include <optional>

#include "stagecraft/dispatch/target.hpp"
#include "stagecraft/kernels/cpu/choose_routines.hpp"
#include "stagecraft/kernels/cpu/step.hpp"
#include "stagecraft/kernels/cpu/store_codes.hpp"
#include "stagecraft/kernels/cpu/store_weights.hpp"

namespace stagecraft::cpu_kernels {

/// What a model on `cpu` needs beside its plans: the inner loops for its type, and threads.
class runtime {
 public:
  static target describe(element_type type, bool fuse) {
    return {.type = type,
            .tile_rows = panel_rows,
            .tile_columns = chunk_columns,
            .head_multiple = chunk_columns,
            .fuse = fuse,
            // Every thread repeats a fused norm, which for more tokens costs more than a kernel of its own.
            .few_tokens = 8,
            .widest_fused_norm = std::numeric_limits<int>::max(),
            .coded_bytes = &coded_matrix::bytes};
  }

  /// What is reserved on the heap. Only unusually large steps need more.
  static std::size_t scratch_bytes(int threads) { return workplace::bytes(threads); }

  runtime(element_type type, int threads, std::optional<instruction_set> set)
      : math_(choose_routines(set ? *set : best_instruction_set(), type)), shared_(threads) {}

  /// Several threads may store at once.
  void store(const weight_piece& piece, const std::byte* bytes) const { store_piece(piece, bytes, math_); }
  void store(const weight_band& band, const coded_rows& codes) const { store_band(band, codes, math_); }

  step begin(const batch_view& batch) {
    shared_.angles.forget();
    return {batch, math_, shared_};
  }

 private:
  routines math_;
  workplace shared_;
};

}  // namespace stagecraft::cpu_kernels
