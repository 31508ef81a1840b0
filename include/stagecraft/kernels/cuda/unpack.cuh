#pragma once

#include <type_traits>

#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/packed_chunks.cuh"

/// A warp turns a chunk of any format into the registers that a plain one would have given. So every kernel
/// and every fusion takes every format, and sums as it does for the values that the codes stand for.
namespace stagecraft::cuda_kernels {

/// Returns `pick(T{}, formats)` for the element type and the list that a weight needs.
template <class Backend>
auto for_weight(element_type type, const weight_view& weight, auto pick) {
  return for_type<Backend>(type, [&](auto element) {
    return weight.coding.format == nullptr ? pick(element, plain_weights{})
                                           : pick(element, typename Backend::formats{});
  });
}

template <class T, class Format>
inline constexpr bool can_hold = is_bf16<T> || !std::is_same_v<Format, packed_format>;

/// Calls `work(format)`.
template <class T>
__device__ void with_format(plain_weights /*formats*/, int /*index*/, const auto& work) {
  work(plain_format{});
}

template <class T, class First, class... Rest>
__device__ void with_format(format_list<First, Rest...> /*formats*/, int index, const auto& work) {
  if constexpr (can_hold<T, First>) {
    if (sizeof...(Rest) == 0 || index == 0) return work(First{});
  }
  if constexpr (sizeof...(Rest) > 0) with_format<T>(format_list<Rest...>{}, index - 1, work);
}

/// What follows a decoder's `load`. Unless `valid`, the chunk may hold anything.
template <class Decoder>
__device__ void finish_unpacking(chunk_words& words, const stored_chunk& chunk, const chunk_access& access,
                                 chunk_operands& to, bool valid) {
  Decoder::prepare(chunk, access, valid, words);
#pragma unroll
  for (int step = 0; step < 4; ++step) to[step] = Decoder::expand(words, step);
}

template <class T, class Format>
__device__ void unpack_chunk(Format /*format*/, const stored_chunk& chunk,
                             [[maybe_unused]] const chunk_access& access, chunk_operands& to,
                             [[maybe_unused]] bool valid = true) {
  if constexpr (std::is_same_v<Format, plain_format>) {
#pragma unroll
    for (int step = 0; step < 4; ++step)
      to[step] = reinterpret_cast<const uint4*>(chunk.codes)[(step * warp_size) + lane_index()];
  } else {
    using decoder = chunk_decoder<T, Format>;
    chunk_words words;
    decoder::load(chunk, access, words);
    finish_unpacking<decoder>(words, chunk, access, to, valid);
  }
}

}  // namespace stagecraft::cuda_kernels
