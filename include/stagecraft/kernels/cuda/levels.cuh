#pragma once

#include <concepts>
#include <cstdint>

#include "stagecraft/core/formats.hpp"
#include "stagecraft/kernels/cuda/thread.cuh"

/// From codes to 16-bit numbers, two at a time.
namespace stagecraft::cuda_kernels {

template <class T>
using pair_of = std::conditional_t<is_bf16<T>, __nv_bfloat162, __half2>;

template <class T>
__device__ pair_of<T> as_pair(std::uint32_t bits) {
  return *reinterpret_cast<const pair_of<T>*>(&bits);
}

template <class Pair>
__device__ std::uint32_t bits_of(const Pair& pair) {
  return *reinterpret_cast<const std::uint32_t*>(&pair);
}

/// (word & mask) ^ flip. With two constants, the compiler would make it two instructions.
__device__ inline std::uint32_t mask_and_flip(std::uint32_t word, std::uint32_t mask, std::uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(flip));
  return word;
}

/// `of` takes a code from the low bits of each half of a word, and gives (its level + `offset`) / `factor`. A
/// format may specialise this for speed.
template <class T, class Format>
struct levels {
  static constexpr float offset = 0;
  static constexpr float factor = 1;

  __device__ static pair_of<T> of(std::uint32_t codes) {
    constexpr std::uint32_t mask = (1U << Format::bits) - 1;
    return as_pair<T>(pack<T>(Format::level(codes & mask), Format::level((codes >> 16U) & mask)));
  }
};

/// A code becomes the mantissa of a number whose last place is 1.
template <class T, class Format>
  requires Format::is_integer
struct levels<T, Format> {
  static constexpr bool fits = !is_bf16<T> || Format::bits < 8;
  static constexpr float offset = is_bf16<T> ? (fits ? 128 : -128) : 1024;
  static constexpr float factor = 1;

  __device__ static pair_of<T> of(std::uint32_t codes) {
    if constexpr (fits) {
      return as_pair<T>(mask_and_flip(codes, ((1U << Format::bits) - 1) * 0x10001U,
                                      is_bf16<T> ? 0x43004300U : 0x64006400U));
    } else {
      // bf16 has room for seven bits. The eighth says whether to take 128 or 256 away.
      return __hsub2_rn(as_pair<T>(mask_and_flip(codes, 0x007f007fU, 0x43004300U)),
                        as_pair<T>(mask_and_flip(codes, 0x00800080U, 0x43804380U)));
    }
  }
};

/// The bits only move, subnormal ones too, and the scale makes up for the exponent's bias.
template <class T>
struct levels<T, fp8_format> {
  static constexpr float offset = 0;
  static constexpr float factor = is_bf16<T> ? 0x1p120F : 0x1p8F;

  __device__ static pair_of<T> of(std::uint32_t codes) {
    constexpr unsigned shift = is_bf16<T> ? 4 : 7;
    return as_pair<T>(((codes << 8U) & 0x80008000U) | ((codes << shift) & (0x007f007fU << shift)));
  }
};

/// The E4M3 codes of two numbers, as the low bytes of a word.
__device__ inline std::uint32_t nearest_two(float low, float high) {
#if __CUDA_ARCH__ >= 900
  std::uint16_t codes = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  return fp8_format::nearest(low) | (fp8_format::nearest(high) << 8U);
#endif
}

}  // namespace stagecraft::cuda_kernels
