#pragma once

#include <cstdint>
#include <type_traits>

#include "stagecraft/kernels/cuda/levels.cuh"

/// A cache in FP8 has the layout of one in 16 bits, with eight bytes for each vector of eight elements.
/// Any byte widens to a finite number, so unused rows need no care.
namespace stagecraft::cuda_kernels {

/// Stands for the cache's element type.
using cached_fp8 = std::uint8_t;

template <class Cached>
inline constexpr bool is_fp8 = std::is_same_v<Cached, cached_fp8>;

template <class T>
__device__ uint2 narrow_to_fp8(const uint4& vector) {
  const auto four = [](std::uint32_t low, std::uint32_t high) {
    const float2 first = unpack<T>(low);
    const float2 second = unpack<T>(high);
    return nearest_two(first.x, second.x) | (nearest_two(first.y, second.y) << 16U);
  };
  return {four(vector.x, vector.y), four(vector.z, vector.w)};
}

template <class T, class Cached>
__device__ void store_vector(Cached* target, const uint4& vector) {
  if constexpr (is_fp8<Cached>) {
    *reinterpret_cast<uint2*>(target) = narrow_to_fp8<T>(vector);
  } else {
    *reinterpret_cast<uint4*>(target) = vector;
  }
}

/// Two of the eight bytes of two words, as a pair. Each is extended by its sign, and its bits then only move.
template <class T>
__device__ std::uint32_t widen_two(std::uint32_t low, std::uint32_t high, int first, int second) {
  constexpr float factor = levels<T, fp8_format>::factor;
  constexpr unsigned shift = is_bf16<T> ? 4 : 7;
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(0x8080 + (first * 0x11) + (second * 0x1100)));
  return bits_of(__hmul2_rn(as_pair<T>((low << shift) & (0x80008000U | (0x007f007fU << shift))),
                            as_pair<T>(pack<T>(factor, factor))));
}

template <class T>
__device__ uint4 widen_fp8(const uint2& bytes) {
  return {widen_two<T>(bytes.x, 0, 0, 2), widen_two<T>(bytes.x, 0, 1, 3), widen_two<T>(bytes.y, 0, 0, 2),
          widen_two<T>(bytes.y, 0, 1, 3)};
}

}  // namespace stagecraft::cuda_kernels
