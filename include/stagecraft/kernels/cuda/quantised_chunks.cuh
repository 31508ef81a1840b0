#pragma once

#include <cstdint>

#include "stagecraft/kernels/cuda/chunk.cuh"
#include "stagecraft/kernels/cuda/levels.cuh"

namespace stagecraft::cuda_kernels {

/// A quantised format whose records are known to be as `quantize` makes them, which saves a tenth or more of
/// the instructions.
template <class Format>
struct with_usual_records : Format {
  __device__ static bool describes(const chunk_access& access) {
    return access.half_step == 0 && access.has_second == Format::has_zeros;
  }
};

/// Reads the chunks of a format in three steps. This is for the quantised ones.
template <class T, class Format, bool Usual = false>
struct chunk_decoder {
  static constexpr int bits = Format::bits;
  /// Where the words have those of both rows, for each half of the columns.
  static constexpr int scales = 8;
  static constexpr int seconds = 10;

  /// A register's codes lie this far up in each half of this word. A word of bytes is all of one row.
  __device__ static int word_of(const operand_site& site) {
    return bits == 4 ? site.index / 4 : (site.index / 4 * 2) + (site.index % 2);
  }
  __device__ static int shift_of(const operand_site& site) {
    return bits == 4 ? site.index % 4 * 4 : site.index % 4 / 2 * 8;
  }

  /// What a record holds for one of the first eight rows, or for one of the last.
  __device__ static float stored_scale(float scale, int half) {
    return Format::is_integer ? scale / integers::unit(place_of(half)) : scale * levels<T, Format>::factor;
  }
  __device__ static float stored_second(float scale, int zero, int half) {
    if (Format::is_integer) return integers::stored_zero(zero, place_of(half));
    return stored_scale(scale, half) - round_to<T>(stored_scale(scale, half));
  }

  __device__ static void load(const stored_chunk& chunk, const chunk_access& access, chunk_words& words) {
    constexpr int middle = 1 << (bits - 1);
    const std::uint32_t usual_seconds =
        Format::is_integer ? pack<T>(stored_second(0, middle, 0), stored_second(0, middle, 1)) : 0;
    load_words<bits>(chunk.codes, words);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* const planes =
          reinterpret_cast<const std::uint32_t*>(chunk.record + (Usual ? 0 : half * access.half_step)) +
          (lane_index() / 4);
      words[scales + half] = planes[0];
      words[seconds + half] = (Usual ? Format::has_zeros : access.has_second) ? planes[8] : usual_seconds;
    }
  }

  /// Unless `valid`, the chunk may hold anything.
  __device__ static void prepare(const stored_chunk& /*chunk*/, const chunk_access& /*access*/,
                                 bool /*valid*/, chunk_words& /*words*/) {}

  /// The operand for 16 columns.
  __device__ static uint4 expand(const chunk_words& words, int step) {
    uint4 operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto of_row = [&](std::uint32_t rows) {
        const T own = i % 2 == 0 ? as_pair<T>(rows).x : as_pair<T>(rows).y;
        return pair_of<T>(own, own);
      };
      const operand_site site{(4 * step) + i};
      const pair_of<T> scale = of_row(words[scales + (step / 2)]);
      const pair_of<T> second = of_row(words[seconds + (step / 2)]);
      const std::uint32_t word = words[word_of(site)];
      std::uint32_t& made = operand_site{i}.in(&operand);
      if constexpr (Format::is_integer) {
        made = bits_of(
            __hmul2_rn(integers::of(word >> (shift_of(site) / 8 * 8), place_of(i % 2), second), scale));
      } else {
        const pair_of<T> value = levels<T, Format>::of(word >> shift_of(site));
        made = bits_of(Usual ? __hmul2_rn(value, scale) : __hfma2(value, scale, __hmul2_rn(value, second)));
      }
    }
    return operand;
  }

 private:
  using integers = integer_levels<T, bits>;

  __device__ static int place_of(int half) { return shift_of({half}) % 8; }
};

template <class T, class Format>
struct chunk_decoder<T, with_usual_records<Format>> : chunk_decoder<T, Format, true> {};

}  // namespace stagecraft::cuda_kernels
