#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "stagecraft/kernels/cpu/coded_runs.hpp"

/// Integer codes times inputs that are rounded to 8 bits. A run's sum is exact, so only the order of the runs
/// shows in a result.
namespace stagecraft::cpu_kernels {

template <class Isa>
STAGECRAFT_INLINE inline void coarsen(const float* values, int count, const coarse_rows& given) {
  using vector = floats<Isa>;
  const coarse_rows to = given;
  const vector rounder = Isa::all(0x1.8p23F);  // Leaves a whole number in the low bits.
  input_run* run = to.runs;
  for (int first = 0; first < count; first += to.run, run += to.group_rows) {
    const int length = std::min(to.run, count - first);
    vector most = Isa::all(1e-30F);
    for (int i = 0; i < length; i += Isa::lanes) {
      const vector next = vector::load(values + first + i);
      most =
          Isa::max(vector(typename vector::raw(typename vector::raw_bits(next.lanes) & 0x7fffffffU)), most);
    }
    const float largest = Isa::largest(most);
    const vector steps = Isa::all(127 / largest);
    vector minus;
    for (int i = 0; i < length; i += Isa::lanes) {
      const vector rounded = Isa::fma(vector::load(values + first + i), steps, rounder);
      Isa::store_low_bytes(rounded, to.at(first) + i);
      minus = minus + (rounder - rounded);
    }
    const float minus_sum = Isa::sum(minus);  // NaN if an input is not finite; then so is the scale.
    *run = {(largest * (1.0F / 127)) + (minus_sum * 0),
            std::bit_cast<std::uint32_t>(minus_sum + 0x1.8p23F) & 0xffffU};
  }
}

/// What a run's zeros take from its sum with one row of input.
template <class Isa>
STAGECRAFT_INLINE inline floats<Isa> zeros_share(const floats<Isa>& zeros, const input_run& input) {
  return Isa::multiply_halves(zeros, repeat_word<Isa>(&input.minus_sum));
}

/// Adds a run's integer sums to those of the runs before it.
template <class Isa>
STAGECRAFT_INLINE inline void add_run(const floats<Isa>& totals, const floats<Isa>& scales,
                                      const input_run& input, float* sums) {
  using vector = floats<Isa>;
  const vector values(
      __builtin_convertvector(typename Isa::raw_integers(totals.lanes), typename vector::raw));
  Isa::fma(values, scales * Isa::all(input.scale), vector::load(sums)).store(sums);
}

/// The sums of `Rows` rows of input with a panel. It always adds to `job.sums`.
template <class Isa, int Bits, int Rows>
class integer_tile {
 public:
  STAGECRAFT_INLINE static void multiply(const product& given, const coded_piece& piece) {
    const product job = given;
    const coarse_rows input = piece.input;
    run::each(job, piece, [&](const run& part) STAGECRAFT_INLINE {
      const input_run* const runs = input.runs + (part.index * input.group_rows);
      integer_tile tile(part, runs);
      const std::byte* values = input.at(part.column);
      const std::byte* const end = values + part.columns;
      for (const std::byte* words = part.codes; values < end;
           words += panel_word_bytes, values += 32 / Bits) {
        part.prefetch_after_words(words);
        tile.add_words(words, values);
      }
      unrolled<Rows * vectors>([&](int i) STAGECRAFT_INLINE {
        add_run(tile.totals_[i], part.scales[i % vectors], runs[i / vectors],
                part.sums(job, i % vectors) + (std::ptrdiff_t{job.row_stride} * (i / vectors)));
      });
    });
  }

 private:
  using vector = floats<Isa>;
  using run = coded_run<Isa>;
  static constexpr int vectors = run::vectors;

  STAGECRAFT_INLINE integer_tile(const run& part, const input_run* runs) {
    unrolled<Rows * vectors>([&](int i) STAGECRAFT_INLINE {
      const auto zeros =
          typename Isa::raw_integers(part.zeros[i % vectors].lanes) - (Bits == 8 ? Isa::byte_offset : 0);
      totals_[i] = zeros_share(vector(typename vector::raw(zeros)), runs[i / vectors]);
    });
  }

  // The compiler loads each word and each input once.
  STAGECRAFT_INLINE void add_words(const std::byte* words, const std::byte* values) {
    unrolled<Rows * vectors>([&](int i) STAGECRAFT_INLINE {
      const vector codes = vector::load(words + (i % vectors * sizeof(vector)));
      const std::byte* const own = values + (i / vectors * span_columns);
      if constexpr (Bits == 8) {
        totals_[i] = Isa::dot_bytes(codes, repeat_word<Isa>(own), totals_[i]);
      } else {
        totals_[i] = Isa::dot_nibbles(codes.low_nibbles(), repeat_word<Isa>(own), codes.high_nibbles(),
                                      repeat_word<Isa>(own + word_bytes), totals_[i]);
      }
    });
  }

  registers<Isa, Rows * vectors> totals_;
};

template <class Isa, int Bits>
void multiply_integers(const product& job, const coded_piece& piece) {
  const auto run = [&]<int Rows>(std::integral_constant<int, Rows>) {
    Isa::template compiled<&integer_tile<Isa, Bits, Rows>::multiply, void, const product&,
                           const coded_piece&>(job, piece);
  };
  if (job.rows == 1) return run(std::integral_constant<int, 1>());
  if (job.rows <= 4) return run(std::integral_constant<int, 4>());
  run(std::integral_constant<int, Isa::integer_rows>());
}

}  // namespace stagecraft::cpu_kernels
