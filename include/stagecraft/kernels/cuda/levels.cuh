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

/// `of` takes a code from the low bits of each half of a word, and gives its level / `factor`. A format that
/// is no integer may specialise this for speed.
template <class T, class Format>
struct levels {
  static constexpr float factor = 1;

  __device__ static pair_of<T> of(std::uint32_t codes) {
    constexpr std::uint32_t mask = (1U << Format::bits) - 1;
    return as_pair<T>(pack<T>(Format::level(codes & mask), Format::level((codes >> 16U) & mask)));
  }
};

/// Integer codes less their zero, exactly, in two instructions and a shift for each byte. A code lies `place`
/// bits up in its byte. In bf16 the byte is read as a subnormal number, and in fp16 as the mantissa of 1024.
template <class T, int Bits>
struct integer_levels {
  /// What one level comes out as. The stored scale makes up for it.
  __device__ static float unit(int place) { return is_bf16<T> ? static_cast<float>(1 << place) / 64 : 1; }

  /// What must be added.
  __device__ static float stored_zero(int zero, int place) {
    return -static_cast<float>(zero + (is_bf16<T> ? 0 : 1024 >> place)) * unit(place);
  }

  __device__ static pair_of<T> of(std::uint32_t bytes, int place, const pair_of<T>& stored_zeros) {
    const std::uint32_t mask = (((1U << Bits) - 1) << place) * 0x10001U;
    const std::uint32_t factor = is_bf16<T> ? 0x7f00U : 0x3c00U - (place << 10);  // 2^127, or 2^-place
    return __hfma2(as_pair<T>(is_bf16<T> ? bytes & mask : mask_and_flip(bytes, mask, 0x64006400U)),
                   as_pair<T>(factor * 0x10001U), stored_zeros);
  }
};

/// The bits only move, subnormal ones too, and the scale makes up for the exponent's bias.
template <class T>
struct levels<T, fp8_format> {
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
