#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "stagecraft/kernels/cpu/routines.hpp"
#include "stagecraft/kernels/cpu/vector.hpp"

namespace stagecraft::cpu_kernels {

/// One run of columns of a coded panel, in as many of its rows as `Vectors` hold.
template <class Isa, int Vectors = 2>
class coded_run {
 public:
  using vector = floats<Isa>;
  static constexpr int vectors = Vectors;

  /// Calls `visit(run)` for each run of a product, in the order of the columns.
  STAGECRAFT_INLINE static void each(const product& job, const coded_piece& piece, const auto& visit) {
    const coded_matrix matrix = *piece.matrix;  // A copy stays in registers.
    coded_run run(job, piece);
    const std::byte* header = piece.header;
    const std::byte* next = job.weights;
    for (int left = piece.left; run.column < job.columns; left -= matrix.run) {
      if (left == 0) {
        header = next;
        next += matrix.header_bytes;
        left = matrix.group;
        for (const std::byte* line = header; line < next; line += cache_line) run.prefetch_after(line);
      }
      run.columns = std::min(matrix.run, job.columns - run.column);
      for (run.row = 0; run.row < panel_rows; run.row += vectors * Isa::lanes) {
        run.codes = next + (run.row * word_bytes);
        run.read_header(matrix, header);
        visit(run);
      }
      next += matrix.code_bytes(run.columns);
      run.column += matrix.run;
      ++run.index;
    }
  }

  /// The place of a vector's sums with the first row of input.
  [[nodiscard]] STAGECRAFT_INLINE float* sums(const product& job, int part) const {
    const unsigned output = row + (part * Isa::lanes);
    return job.sums + (output / half_panel * job.half_stride) + (output % half_panel);
  }

  /// Keeps the requests for later weights in step with the reading of these.
  STAGECRAFT_INLINE void prefetch_after_words(const std::byte* words) const {
    prefetch_after(words);
    if constexpr (vectors * sizeof(vector) > cache_line) prefetch_after(words + cache_line);
  }

  registers<Isa, vectors> scales;
  registers<Isa, vectors> zeros;  ///< As integers.
  const std::byte* codes = nullptr;
  int index = 0;
  int column = 0;  ///< Within the product.
  int columns = 0;
  int row = 0;  ///< Within the panel.

 private:
  STAGECRAFT_INLINE coded_run(const product& job, const coded_piece& piece)
      : start_(job.weights), ahead_(job.ahead), ahead_shift_(piece.ahead_shift) {}

  STAGECRAFT_INLINE void read_header(const coded_matrix& matrix, const std::byte* header) {
    unrolled<vectors>([&](int part) STAGECRAFT_INLINE {
      const int first = row + (part * Isa::lanes);
      scales[part] = load_as<Isa>(matrix.scale_type, header + (first * size_of(matrix.scale_type)));
      zeros[part] = matrix.zeros_at > 0 ? Isa::load_bytes(header + matrix.zeros_at + first)
                                        : Isa::all(std::bit_cast<float>(matrix.common_zero));
    });
  }

  STAGECRAFT_INLINE void prefetch_after(const std::byte* read) const {
    prefetch(ahead_ + ((read - start_) >> ahead_shift_));
  }

  const std::byte* start_;
  const std::byte* ahead_;
  int ahead_shift_;
};

}  // namespace stagecraft::cpu_kernels
