#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/quantised_chunks.cuh"

namespace stagecraft::cuda_kernels {

/// A lane has eight words of low bytes, with two registers' in each. Then come four words with the signs and
/// the places of eight high bytes each: four where they belong, and four rotated by half a byte. The record
/// is the window's start and the count of escapes, and then an entry for each or, if there are too many, in
/// its second word the chunk's place in the spare plane.
template <class T>
struct chunk_decoder<T, packed_format> {
  static constexpr int low_words = 8;
  static constexpr int head = packed_format::bits;  ///< The word that holds the record's first, once loaded.
  static constexpr std::uint32_t kept = 0x87878787U;

  /// Where a value's low byte is among the low words, and its high byte among eight words of those.
  __device__ static int word_of(const operand_site& site) { return site.index / 2; }
  __device__ static int byte_of(const operand_site& site, int half) { return (site.index % 2 * 2) + half; }

  /// Puts the bits of high word `word` where they are stored, or takes them from there.
  __device__ static std::uint32_t folded(std::uint32_t bits, int word) {
    return word % 2 == 0 ? bits : __funnelshift_l(bits, bits, 4);
  }
  __device__ static std::uint32_t unfolded(const std::uint32_t* four, int word) {
    return word % 2 == 0 ? four[word / 2] : __funnelshift_r(four[word / 2], four[word / 2], 4);
  }

  /// `flips` is what the high byte must be XORed with.
  __device__ static std::uint16_t entry(const operand_site& site, int half, std::uint32_t flips) {
    return (lane_index() << 11) | (word_of(site) << 8) | flips | byte_of(site, half);
  }

  __device__ static void mend(std::uint32_t entry, std::uint32_t* high) {
    const std::uint32_t own = __funnelshift_lc(0, 1, (entry >> 8U) - (lane_index() * low_words));
    const std::uint32_t flips = __funnelshift_l(0, entry & 0x78U, entry * 8);
#pragma unroll
    for (int i = 0; i < low_words; ++i)
      asm("{ .reg .pred own; setp.ne.u32 own, %1, 0; @own xor.b32 %0, %0, %2; }"
          : "+r"(high[i])
          : "r"(own & (1U << i)), "r"(flips));
  }

  __device__ static void load(const stored_chunk& chunk, const chunk_access& /*access*/, chunk_words& words) {
    words[head] = *reinterpret_cast<const std::uint32_t*>(chunk.record);
    load_words<packed_format::bits>(chunk.codes, words);
  }

  __device__ static void prepare(const stored_chunk& chunk, const chunk_access& access, bool valid,
                                 chunk_words& words) {
    const std::uint32_t first = words[head];
    const std::uint32_t start = __byte_perm(first, 0, 0);
    std::uint32_t* const high = words + low_words;
#pragma unroll
    for (int i = low_words - 1; i >= 0; --i) high[i] = (unfolded(high, i) & kept) + start;
    if ((first & 0xff00U) == 0 || !valid) return;
    auto escapes = static_cast<int>((first >> 8U) & 0xffU);
    if (escapes > packed_chunk::most_escapes) {
      const std::size_t place = reinterpret_cast<const std::uint32_t*>(chunk.record)[1];
      std::uint32_t spare[4];
      load_words<4>(access.spare + (place * packed_chunk::spare_bytes), spare);
#pragma unroll
      for (int i = 0; i < low_words; ++i) high[i] ^= unfolded(spare, i) & ~kept;
      return;
    }
    mend(first >> 16U, high);
#pragma unroll 1
    for (; escapes > 1; --escapes) mend(reinterpret_cast<const std::uint16_t*>(chunk.record)[escapes], high);
  }

  __device__ static uint4 expand(const chunk_words& words, int step) {
    const auto join = [&](int word, unsigned bytes) {
      return __byte_perm(words[(2 * step) + word], words[low_words + (2 * step) + word], bytes);
    };
    return {join(0, 0x5140), join(0, 0x7362), join(1, 0x5140), join(1, 0x7362)};
  }
};

}  // namespace stagecraft::cuda_kernels
