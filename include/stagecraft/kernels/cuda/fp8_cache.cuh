#pragma once

#include <cstdint>
#include <type_traits>

#include "stagecraft/kernels/cuda/levels.cuh"

/// A cache in FP8 has the layout of one in 16 bits, with eight bytes for each vector of eight elements.
/// Attention widens them in shared memory. Any byte widens to a finite number, so unused rows need no care.
namespace stagecraft::cuda_kernels {

/// Stands for the cache's element type.
using cached_fp8 = std::uint8_t;

template <class Cached>
inline constexpr bool is_fp8 = std::is_same_v<Cached, cached_fp8>;

template <class T>
__device__ uint2 narrow_to_fp8(const uint4& vector) {
  const auto two = [](std::uint32_t bits) {
    const float2 pair = unpack<T>(bits);
    return fp8_format::nearest(pair.x) | (fp8_format::nearest(pair.y) << 16U);
  };
  return {two(vector.x) | (two(vector.y) << 8U), two(vector.z) | (two(vector.w) << 8U)};
}

template <class T, class Cached>
__device__ void store_vector(Cached* target, const uint4& vector) {
  if constexpr (is_fp8<Cached>) {
    *reinterpret_cast<uint2*>(target) = narrow_to_fp8<T>(vector);
  } else {
    *reinterpret_cast<uint4*>(target) = vector;
  }
}

template <class T>
__device__ uint4 widen_fp8(const uint2& bytes) {
  using level = levels<T, fp8_format>;
  const auto two = [factor = as_pair<T>(pack<T>(level::factor, level::factor))](std::uint32_t codes) {
    return bits_of(__hmul2_rn(level::of(codes), factor));
  };
  return {two(bytes.x), two(bytes.x >> 8U), two(bytes.y), two(bytes.y >> 8U)};
}

}  // namespace stagecraft::cuda_kernels
