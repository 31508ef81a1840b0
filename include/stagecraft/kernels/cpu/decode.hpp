#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cpu/coded_runs.hpp"

namespace stagecraft::cpu_kernels {

/// Turns codes into the weights that they stand for: exactly in fp32, and then rounded if `Operand` is bf16.
template <class Isa, level_kind Kind, element_type Operand>
class decoder {
 public:
  /// Writes them to `piece.decoded` as a panel of `Operand`. Without that, it multiplies one row by them in
  /// the order of a `register_tile`.
  STAGECRAFT_INLINE static void decode(const product& given, const coded_piece& piece) {
    const product job = given;
    std::byte* const decoded = piece.decoded;
    const float* const levels = piece.levels;
    run::each(job, piece, [&](const run& part) STAGECRAFT_INLINE {
      registers<Isa, run::vectors> sums;
      if (decoded == nullptr && (job.resume || part.column > 0))
        unrolled<run::vectors>([&](int v) STAGECRAFT_INLINE { sums[v] = vector::load(part.sums(job, v)); });
      const std::byte* words = part.codes;
      const unsigned end = part.column + part.columns;
      for (unsigned column = part.column; column < end; column += word_columns, words += panel_word_bytes) {
        part.prefetch_after_words(words);
        const unsigned within = column % chunk_columns;
        const std::size_t input = (((column - within) * Isa::group_rows) + within) * size_of(Operand);
        const std::size_t output =
            (std::size_t{column} * panel_rows * size_of(Operand)) + (part.row * word_bytes);
        each_step([&](int step) STAGECRAFT_INLINE {
          registers<Isa, run::vectors> weights;
          unrolled<run::vectors>(
              [&](int v) STAGECRAFT_INLINE { weights[v] = operand(part, words, v, step, levels); });
          if (decoded != nullptr) [[unlikely]] {  // Or g++ keeps the sums in memory.
            std::byte* const to = decoded + output + (step * panel_word_bytes);
            unrolled<run::vectors>([&](int v)
                                       STAGECRAFT_INLINE { weights[v].store(to + (v * sizeof(vector))); });
          } else {
            const vector value = repeat_word<Isa>(job.input + input + (step * word_bytes));
            unrolled<run::vectors>(
                [&](int v) STAGECRAFT_INLINE { sums[v] = add_product<Operand>(weights[v], value, sums[v]); });
          }
        });
      }
      if (decoded == nullptr)
        unrolled<run::vectors>([&](int v) STAGECRAFT_INLINE { sums[v].store(part.sums(job, v)); });
    });
  }

 private:
  using vector = floats<Isa>;
  using run = coded_run<Isa, Isa::lanes == 8 ? 4 : 2>;  // With two sums, AVX2 would wait for each.
  using raw = typename vector::raw;
  using raw_bits = typename vector::raw_bits;

  static constexpr int bits = Kind == level_kind::nibble || Kind == level_kind::nibble_table ? 4 : 8;
  static constexpr int word_columns = 32 / bits;
  static constexpr int together = columns_together(Operand);
  /// With fewer registers, unrolling costs more than it gains.
  static constexpr bool unrolls = Isa::lanes == 16 && Kind != level_kind::byte_table;

  STAGECRAFT_INLINE static void each_step(const auto& body) {
    if constexpr (unrolls) {
      unrolled<word_columns / together>(body);
    } else {
      for (int step = 0; step < word_columns / together; ++step) body(step);
    }
  }

  STAGECRAFT_INLINE static vector operand(const run& part, const std::byte* words, int v, int step,
                                          const float* levels) {
    const vector word = vector::load(words + (v * sizeof(vector)));
    if constexpr (together == 1) {
      return level(word, step, part.zeros[v], levels) * part.scales[v];
    } else if constexpr (Kind == level_kind::e4m3) {
      return Isa::e4m3_pairs(word, step, part.scales[v]);
    } else {
      return Isa::pair_up(level(word, 2 * step, part.zeros[v], levels) * part.scales[v],
                          level(word, (2 * step) + 1, part.zeros[v], levels) * part.scales[v]);
    }
  }

  /// Of one of a word's columns, less the zero.
  STAGECRAFT_INLINE static vector level(const vector& word, int column, const vector& zeros,
                                        [[maybe_unused]] const float* levels) {
    const int place = ((column & 3) * 8) + (column & 4);
    const auto all = raw_bits(word.lanes);
    if constexpr (Kind == level_kind::byte || Kind == level_kind::nibble) {
      // Under the right exponent, a code is its own value where it lies.
      const int low = unrolls ? place % 16 : 0;
      const std::uint32_t exponent = (150U - low) << 23U;
      return vector(raw(((all >> (place - low)) & (((1U << bits) - 1) << low)) | exponent) -
                    raw((raw_bits(zeros.lanes) << low) | exponent));
    } else if constexpr (Kind == level_kind::e4m3) {
      // No subnormal float is made: those are slow, and a caller may have them flushed.
      const raw_bits top = all << (24 - place);
      const vector normal(raw(((top >> 4) & 0x07f00000U) + (120U << 23U)));
      const vector size = Isa::min(normal, Isa::fma(normal, Isa::all(2), Isa::all(-0x1p-6F)));
      return vector(raw(raw_bits(size.lanes) | (top & 0x80000000U)));
    } else {
      return Isa::template look_up<bits>(levels, vector(raw(all >> place)));
    }
  }
};

}  // namespace stagecraft::cpu_kernels
