#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/levels.cuh"

/// A warp turns a chunk of any format into the registers that a plain one would have given. So every kernel
/// and every fusion takes every format, and sums as it does for the values that the codes stand for.
namespace stagecraft::cuda_kernels {

/// A lane's part of a chunk: for each 16 columns, the first operand of a product.
using chunk_operands = uint4[4];

/// A kernel is compiled for plain weights, or for a list of formats among which it branches. So a format adds
/// no kernel for products.
using plain_weights = format_list<>;
struct plain_format {};

template <class Formats>
inline constexpr bool is_plain = std::is_same_v<Formats, plain_weights>;

/// What a kernel needs to know of a weight's chunks.
struct chunk_access : gpu_layout::chunk_form {
  int format = 0;                ///< Its place in the kernel's list.
  const uint4* spare = nullptr;  ///< Of `packed_format`.

  template <class Formats>
  chunk_access(Formats /*formats*/, const weight_view& weight) : chunk_form(weight.coding) {
    if (weight.coding.format == nullptr) return;
    const auto is_own = [&](const weight_format* built) { return built->name == weight.coding.format->name; };
    format = static_cast<int>(std::ranges::find_if(Formats::all, is_own) - Formats::all.begin());
    require(format < static_cast<int>(Formats::all.size()), "cuda: this kernel was not built for {} weights",
            weight.coding.format->name);
    spare =
        static_cast<const uint4*>(weight.data) + (gpu_layout::chunk_count(weight) * bytes / sizeof(uint4));
  }

  template <class Formats>
  [[nodiscard]] __device__ int bytes_in() const {
    return is_plain<Formats> ? gpu_layout::chunk_bytes : bytes;
  }
};

/// Returns `pick(T{}, formats)` for the element type and the list that a weight needs.
template <class Backend>
auto for_weight(element_type type, const weight_view& weight, auto pick) {
  return for_type<Backend>(type, [&](auto element) {
    return weight.coding.format == nullptr ? pick(element, plain_weights{})
                                           : pick(element, typename Backend::formats{});
  });
}

/// Calls `work(format)`.
template <class T>
__device__ void with_format(plain_weights /*formats*/, int /*index*/, const auto& work) {
  work(plain_format{});
}

template <class T, class First, class... Rest>
__device__ void with_format(format_list<First, Rest...> /*formats*/, int index, const auto& work) {
  if constexpr (is_bf16<T> || !std::is_same_v<First, packed_format>) {
    if (sizeof...(Rest) == 0 || index == 0) return work(First{});
  }
  if constexpr (sizeof...(Rest) > 0) with_format<T>(format_list<Rest...>{}, index - 1, work);
}

/// Register `index` of a lane's 16. It holds two neighbouring columns of one row.
struct operand_site {
  int index;

  [[nodiscard]] __device__ std::uint32_t& in(uint4* all) const {
    uint4& step = all[index / 4];
    return index % 4 < 2 ? (index % 2 == 0 ? step.x : step.y) : (index % 2 == 0 ? step.z : step.w);
  }
  [[nodiscard]] __device__ int row() const { return (lane_index() / 4) + (index % 2 * 8); }
  [[nodiscard]] __device__ int column() const { return (index / 2 * 8) + (lane_index() % 4 * 2); }

  /// Its codes lie this far up in each half of this word of the lane's. A word of bytes is all of one row.
  [[nodiscard]] __device__ int word(int bits) const {
    return bits == 4 ? index / 4 : (index / 4 * 2) + (index % 2);
  }
  [[nodiscard]] __device__ int shift(int bits) const { return bits == 4 ? index % 4 * 4 : index % 4 / 2 * 8; }
};

/// A chunk starts with [vector][lane] of 16 bytes.
template <int Words>
__device__ void load_words(const std::byte* chunk, std::uint32_t* words) {
#pragma unroll
  for (int i = 0; i < Words; i += 4) {
    const uint4 vector = reinterpret_cast<const uint4*>(chunk)[(i / 4 * warp_size) + lane_index()];
    words[i] = vector.x;
    words[i + 1] = vector.y;
    words[i + 2] = vector.z;
    words[i + 3] = vector.w;
  }
}

/// Three words hold four registers. Each has one where it belongs, and a third of the fourth in bits 11 to 14
/// of its halves. The record is the window's first exponent with the count of escapes, and then an entry for
/// each or, if there are too many, in its second word the chunk's place in the spare plane.
struct packed_words {
  static constexpr std::uint32_t kept = 0x87ff87ffU;
  static constexpr std::uint32_t base_mask = 0x7f80U;
  static constexpr std::uint32_t count_mask = 0xfU;
  static constexpr int exponent_shift = 7;
  static constexpr int mended_shift = 11;

  __device__ static uint4 expand(const std::uint32_t* words) {
    return {words[0] & kept, words[1] & kept, words[2] & kept,
            ((words[0] >> 11U) & 0x000f000fU) | ((words[1] >> 7U) & 0x00f000f0U) |
                ((words[2] >> 3U) & 0x07000700U) | ((words[2] << 1U) & 0x80008000U)};
  }

  __device__ static void compress(const uint4& four, std::uint32_t* words) {
    words[0] = four.x | ((four.w & 0x000f000fU) << 11U);
    words[1] = four.y | ((four.w & 0x00f000f0U) << 7U);
    words[2] = four.z | ((four.w & 0x07000700U) << 3U) | ((four.w & 0x80008000U) >> 1U);
  }

  /// `flips` is what the high half of the exponent must be XORed with.
  __device__ static std::uint16_t entry(const operand_site& site, int half, std::uint32_t flips) {
    return (lane_index() << 9) | (site.index << 5) | (half << 4) | flips;
  }

  template <int Steps>
  __device__ static void mend(int entry, int first_step, uint4* operands) {
    const int own = entry >> 9 == lane_index() ? ((entry >> 5) & 15) - (4 * first_step) : -1;
    const std::uint32_t flips = (entry & 15) << (mended_shift + (entry & 16));
#pragma unroll
    for (int i = 0; i < 4 * Steps; ++i) operand_site{i}.in(operands) ^= i == own ? flips : 0;
  }
};

/// A lane's share of a chunk of any format, as loaded. It is one type, so that a kernel can share its
/// products among formats: ptxas gives each wgmma in the code registers of its own.
template <class T>
class chunk_codes {
 public:
  template <class Format>
  __device__ void load(Format /*format*/, const std::byte* chunk, const chunk_access& access) {
    constexpr int bits = Format::bits;
    const std::uint32_t usual_seconds =
        Format::is_integer ? bits_of(levels<T, Format>::of(0x10001U << (bits - 1))) : 0;
    load_words<bits>(chunk, words_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* const planes = reinterpret_cast<const std::uint32_t*>(chunk + gpu_layout::code_bytes(bits) +
                                                                        (half * access.half_step)) +
                                 (lane_index() / 4);
      words_[scales + half] = planes[0];
      words_[seconds + half] = access.has_second ? planes[8] : usual_seconds;
    }
  }

  __device__ void load(packed_format /*format*/, const std::byte* chunk, const chunk_access& /*access*/) {
    head_ = record_of(chunk)[0];
    load_words<packed_format::bits>(chunk, words_);
  }

  __device__ void forget_escapes() { head_ = 0; }

  /// Gives the operands for `Steps` times 16 columns.
  template <int Steps, class Format>
  __device__ void expand(Format /*format*/, int first_step, const std::byte* /*chunk*/,
                         const chunk_access& /*access*/, uint4* to) const {
#pragma unroll
    for (int i = 0; i < 4 * Steps; ++i) {
      const auto of_row = [&](std::uint32_t rows) {
        const T own = i % 2 == 0 ? as_pair<T>(rows).x : as_pair<T>(rows).y;
        return pair_of<T>(own, own);
      };
      const operand_site site{(4 * first_step) + i};
      const pair_of<T> value =
          levels<T, Format>::of(words_[site.word(Format::bits)] >> site.shift(Format::bits));
      const pair_of<T> scale = of_row(words_[scales + (site.index / 8)]);
      const pair_of<T> second = of_row(words_[seconds + (site.index / 8)]);
      operand_site{i}.in(to) = bits_of(Format::is_integer ? __hmul2_rn(__hsub2_rn(value, second), scale)
                                                          : __hfma2(value, scale, __hmul2_rn(value, second)));
    }
  }

  template <int Steps>
  __device__ void expand(packed_format /*format*/, int first_step, const std::byte* chunk,
                         const chunk_access& access, uint4* to) const {
    const std::uint32_t base = (head_ & packed_words::base_mask) * 0x10001U;
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      const uint4 low = packed_words::expand(words_ + (3 * (first_step + step)));
      to[step] = {low.x + base, low.y + base, low.z + base, low.w + base};
    }
    int escapes = static_cast<int>(head_ & packed_words::count_mask);
    if (escapes == 0) return;
    if (escapes > packed_chunk::most_escapes) {
      const std::size_t place = reinterpret_cast<const std::uint32_t*>(record_of(chunk))[1];
      const auto* const spare =
          reinterpret_cast<const std::uint32_t*>(access.spare + (place * warp_size) + lane_index()) +
          first_step;
#pragma unroll
      for (int i = 0; i < 4 * Steps; ++i) {
        const operand_site site{i};
        site.in(to) ^= ((spare[site.word(4)] >> site.shift(4)) & 0x000f000fU) << packed_words::mended_shift;
      }
      return;
    }
#pragma unroll 1
    for (; escapes > 0; --escapes) packed_words::mend<Steps>(record_of(chunk)[escapes], first_step, to);
  }

 private:
  /// Where a quantised format has those of both rows, for each half of the columns.
  static constexpr int scales = 8;
  static constexpr int seconds = 10;

  __device__ static const std::uint16_t* record_of(const std::byte* chunk) {
    return reinterpret_cast<const std::uint16_t*>(chunk + packed_chunk::value_bytes);
  }

  std::uint32_t words_[packed_format::bits];
  std::uint32_t head_;
};

/// Unless `valid`, the chunk may hold anything.
template <class T, class Format>
__device__ void unpack_chunk([[maybe_unused]] Format format, const std::byte* chunk,
                             [[maybe_unused]] const chunk_access& access, chunk_operands& to,
                             [[maybe_unused]] bool valid = true) {
  if constexpr (std::is_same_v<Format, plain_format>) {
#pragma unroll
    for (int step = 0; step < 4; ++step)
      to[step] = reinterpret_cast<const uint4*>(chunk)[(step * warp_size) + lane_index()];
  } else {
    chunk_codes<T> codes;
    codes.load(format, chunk, access);
    if (!valid) codes.forget_escapes();
    codes.template expand<4>(format, 0, chunk, access, to);
  }
}

}  // namespace stagecraft::cuda_kernels
