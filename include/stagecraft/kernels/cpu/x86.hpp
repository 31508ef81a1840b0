#pragma once

#ifdef __x86_64__

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cpu/vector.hpp"

#define STAGECRAFT_AVX2 __attribute__((target("avx2,fma,f16c")))
#define STAGECRAFT_AVX512 \
  __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")))

// The members mean what those of `portable` do.
namespace stagecraft::cpu_kernels {

struct avx2 {
  using raw_floats = float __attribute__((vector_size(32)));
  using raw_bits = std::uint32_t __attribute__((vector_size(32)));
  using raw_integers = std::int32_t __attribute__((vector_size(32)));
  using vector = floats<avx2>;

  static constexpr int lanes = 8;
  static constexpr int group_rows = 6;
  static constexpr int accumulators = 12;
  static constexpr bool multiplies_pairs = false;
  static constexpr int integer_rows = 4;
  static constexpr int byte_offset = 128;  ///< What `dot_bytes` takes from each code.

  template <auto Routine, class Result, class... Arguments>
  STAGECRAFT_AVX2 __attribute__((flatten)) static Result compiled(Arguments... arguments) {
    return Routine(arguments...);
  }

  STAGECRAFT_AVX2 static vector all(float value) { return vector(_mm256_set1_ps(value)); }
  STAGECRAFT_AVX2 static vector fma(const vector& a, const vector& b, const vector& c) {
    return vector(_mm256_fmadd_ps(a.lanes, b.lanes, c.lanes));
  }
  STAGECRAFT_AVX2 static vector max(const vector& a, const vector& b) {
    return vector(_mm256_max_ps(a.lanes, b.lanes));
  }
  STAGECRAFT_AVX2 static vector min(const vector& a, const vector& b) {
    return vector(_mm256_min_ps(a.lanes, b.lanes));
  }
  STAGECRAFT_AVX2 static vector if_less(const vector& a, const vector& b, const vector& then,
                                        const vector& otherwise) {
    return vector(_mm256_blendv_ps(otherwise.lanes, then.lanes, _mm256_cmp_ps(a.lanes, b.lanes, _CMP_LT_OQ)));
  }

  STAGECRAFT_AVX2 static float sum(const vector& of) {
    __m128 part = _mm256_castps256_ps128(of.lanes) + _mm256_extractf128_ps(of.lanes, 1);
    part += _mm_movehl_ps(part, part);
    return _mm_cvtss_f32(part + _mm_movehdup_ps(part));
  }
  STAGECRAFT_AVX2 static float largest(const vector& of) {
    __m128 part = _mm_max_ps(_mm256_castps256_ps128(of.lanes), _mm256_extractf128_ps(of.lanes, 1));
    part = _mm_max_ps(part, _mm_movehl_ps(part, part));
    return _mm_cvtss_f32(_mm_max_ps(part, _mm_movehdup_ps(part)));
  }

  STAGECRAFT_AVX2 static vector load_bf16(const void* from) {
    return vector(raw_floats(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from)))))
        .first_of_pairs();
  }
  STAGECRAFT_AVX2 static void store_bf16(const vector& values, void* to) {
    const auto bits = __m256i(raw_bits(values.rounded_to_bf16().lanes) >> 16);
    _mm_storeu_si128(static_cast<__m128i*>(to),
                     _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
  }
  STAGECRAFT_AVX2 static vector load_f16(const void* from) {
    return vector(_mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from))));
  }
  STAGECRAFT_AVX2 static void store_f16(const vector& values, void* to) {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(values.lanes, _MM_FROUND_TO_NEAREST_INT));
  }

  STAGECRAFT_AVX2 static vector load_bytes(const std::byte* from) {
    return words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
  }
  STAGECRAFT_AVX2 static void store_low_bytes(const vector& values, std::byte* to) {
    const __m256i low = _mm256_shuffle_epi8(__m256i(values.lanes), _mm256_set1_epi32(0x0c080400));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to),
                     _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
  }

  template <int Bits>
  STAGECRAFT_AVX2 static vector look_up(const float* table, const vector& indices) {
    const auto at = raw_bits(indices.lanes);
    if constexpr (Bits == 8) return vector(_mm256_i32gather_ps(table, __m256i(at & 255U), sizeof(float)));
    return vector(_mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), __m256i(at)),
                                   _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + lanes), __m256i(at)),
                                   raw_floats(at << 28)));
  }

  /// In each lane, the sum of the products of its two signed halves.
  STAGECRAFT_AVX2 static vector multiply_halves(const vector& a, const vector& b) {
    return words(_mm256_madd_epi16(__m256i(a.lanes), __m256i(b.lanes)));
  }
  /// Adds to each lane the products of its four unsigned codes and its four inputs, from -127 to 127.
  STAGECRAFT_AVX2 static vector dot_bytes(const vector& codes, const vector& inputs, const vector& sums) {
    // Two products of whole codes would not fit in 16 bits.
    const auto centred = __m256i(raw_bits(codes.lanes) ^ 0x80808080U);
    return add_halves(
        _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(__m256i(inputs.lanes), centred)),
        sums);
  }
  /// The same twice over, for codes below 16.
  STAGECRAFT_AVX2 static vector dot_nibbles(const vector& codes, const vector& inputs,
                                            const vector& next_codes, const vector& next_inputs,
                                            const vector& sums) {
    return add_halves(
        _mm256_add_epi16(_mm256_maddubs_epi16(__m256i(codes.lanes), __m256i(inputs.lanes)),
                         _mm256_maddubs_epi16(__m256i(next_codes.lanes), __m256i(next_inputs.lanes))),
        sums);
  }

 private:
  STAGECRAFT_AVX2 static vector words(__m256i bits) { return vector(raw_floats(bits)); }
  STAGECRAFT_AVX2 static vector add_halves(__m256i halves, const vector& sums) {
    return words(_mm256_add_epi32(__m256i(sums.lanes), _mm256_madd_epi16(halves, _mm256_set1_epi16(1))));
  }
};

struct avx512 {
  using raw_floats = float __attribute__((vector_size(64)));
  using raw_bits = std::uint32_t __attribute__((vector_size(64)));
  using raw_integers = std::int32_t __attribute__((vector_size(64)));
  using vector = floats<avx512>;

  static constexpr int lanes = 16;
  static constexpr int group_rows = 8;
  static constexpr int accumulators = 16;
  static constexpr bool multiplies_pairs = true;
  static constexpr int integer_rows = 8;
  static constexpr int byte_offset = 0;

  template <auto Routine, class Result, class... Arguments>
  STAGECRAFT_AVX512 __attribute__((flatten)) static Result compiled(Arguments... arguments) {
    return Routine(arguments...);
  }

  STAGECRAFT_AVX512 static vector all(float value) { return vector(_mm512_set1_ps(value)); }
  STAGECRAFT_AVX512 static vector fma(const vector& a, const vector& b, const vector& c) {
    return vector(_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes));
  }
  /// Each lane of `a` and `b` holds two bf16 values; both products are added to `c`.
  STAGECRAFT_AVX512 static vector fma_pairs(const vector& a, const vector& b, const vector& c) {
    return vector(_mm512_dpbf16_ps(c.lanes, __m512bh(a.lanes), __m512bh(b.lanes)));
  }
  STAGECRAFT_AVX512 static vector max(const vector& a, const vector& b) {
    return vector(_mm512_maskz_max_ps(every, a.lanes, b.lanes));
  }
  STAGECRAFT_AVX512 static vector min(const vector& a, const vector& b) {
    return vector(_mm512_maskz_min_ps(every, a.lanes, b.lanes));
  }
  STAGECRAFT_AVX512 static vector if_less(const vector& a, const vector& b, const vector& then,
                                          const vector& otherwise) {
    return vector(
        _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a.lanes, b.lanes, _CMP_LT_OQ), otherwise.lanes, then.lanes));
  }

  STAGECRAFT_AVX512 static float sum(const vector& of) { return avx2::sum(half<0>(of) + half<1>(of)); }
  STAGECRAFT_AVX512 static float largest(const vector& of) {
    return avx2::largest(avx2::max(half<0>(of), half<1>(of)));
  }

  STAGECRAFT_AVX512 static vector load_bf16(const void* from) {
    return vector(raw_floats(_mm512_maskz_cvtepu16_epi32(
                      every, _mm256_loadu_si256(static_cast<const __m256i*>(from)))))
        .first_of_pairs();
  }
  STAGECRAFT_AVX512 static void store_bf16(const vector& values, void* to) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), __m256i(_mm512_cvtneps_pbh(values.lanes)));
  }
  STAGECRAFT_AVX512 static vector load_f16(const void* from) {
    return vector(_mm512_maskz_cvtph_ps(every, _mm256_loadu_si256(static_cast<const __m256i*>(from))));
  }
  STAGECRAFT_AVX512 static void store_f16(const vector& values, void* to) {
    _mm256_storeu_si256(static_cast<__m256i*>(to),
                        _mm512_maskz_cvtps_ph(every, values.lanes, _MM_FROUND_TO_NEAREST_INT));
  }

  /// Rounds both to bf16, as the pairs that `fma_pairs` takes.
  STAGECRAFT_AVX512 static vector pair_up(const vector& first, const vector& second) {
    const auto places = (lane_numbers() * 0x10001U) + (16U << 16U);
    return words(
        _mm512_permutexvar_epi16(__m512i(places), __m512i(_mm512_cvtne2ps_pbh(second.lanes, first.lanes))));
  }

  /// The first or last two E4M3 codes of each lane, times its scale, as such pairs.
  STAGECRAFT_AVX512 static vector e4m3_pairs(const vector& codes, int which, const vector& scales) {
    // With a zero after its sign, a code is the top of an fp16 value of 1/256 its level.
    const raw_bits places = ((lane_numbers() % 4) * 0x04000400U) + (which == 0 ? 0x01800080U : 0x03800280U);
    const __m512i tops = _mm512_shuffle_epi8(__m512i(codes.lanes), __m512i(places));
    const vector halves(raw_floats(raw_bits(_mm512_srai_epi16(tops, 1)) & 0xbf80bf80U));
    return words(__m512i(
        _mm512_cvtne2ps_pbh(scaled_half<1>(halves, scales).lanes, scaled_half<0>(halves, scales).lanes)));
  }

  STAGECRAFT_AVX512 static vector load_bytes(const std::byte* from) {
    return words(_mm512_maskz_cvtepu8_epi32(every, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  STAGECRAFT_AVX512 static void store_low_bytes(const vector& values, std::byte* to) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm512_maskz_cvtepi32_epi8(every, __m512i(values.lanes)));
  }

  template <int Bits>
  STAGECRAFT_AVX512 static vector look_up(const float* table, const vector& indices) {
    const auto at = __m512i(indices.lanes);
    if constexpr (Bits == 4) {
      return vector(_mm512_maskz_permutexvar_ps(every, at, _mm512_loadu_ps(table)));
    } else if constexpr (Bits == 5) {
      return vector(_mm512_permutex2var_ps(_mm512_loadu_ps(table), at, _mm512_loadu_ps(table + lanes)));
    } else {
      constexpr int top = 1 << (Bits - 1);
      return vector(_mm512_mask_blend_ps(_mm512_test_epi32_mask(at, _mm512_set1_epi32(top)),
                                         look_up<Bits - 1>(table, indices).lanes,
                                         look_up<Bits - 1>(table + top, indices).lanes));
    }
  }

  STAGECRAFT_AVX512 static vector multiply_halves(const vector& a, const vector& b) {
    return words(_mm512_madd_epi16(__m512i(a.lanes), __m512i(b.lanes)));
  }
  STAGECRAFT_AVX512 static vector dot_bytes(const vector& codes, const vector& inputs, const vector& sums) {
    // With the intrinsic, g++ 12 copies each sum to another register and back.
    raw_floats result = sums.lanes;
    asm("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(codes.lanes), "v"(inputs.lanes));
    return vector(result);
  }
  STAGECRAFT_AVX512 static vector dot_nibbles(const vector& codes, const vector& inputs,
                                              const vector& next_codes, const vector& next_inputs,
                                              const vector& sums) {
    return dot_bytes(next_codes, next_inputs, dot_bytes(codes, inputs, sums));
  }

 private:
  STAGECRAFT_AVX512 static vector words(__m512i bits) { return vector(raw_floats(bits)); }
  STAGECRAFT_AVX512 static raw_bits lane_numbers() {
    return raw_bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  }

  template <int Index>
  STAGECRAFT_AVX512 static vector scaled_half(const vector& halves, const vector& scales) {
    const auto owners = __m512i((lane_numbers() / 2) + (Index * lanes / 2));
    return vector(_mm512_maskz_cvtph_ps(every, __m256i(half<Index>(halves).lanes)) *
                  _mm512_maskz_permutexvar_ps(every, owners, scales.lanes * 256));
  }

  // The unmasked forms compile to the same instructions, but g++ 12 warns that they read undefined values.
  static constexpr __mmask16 every = 0xffff;

  template <int Index>
  STAGECRAFT_AVX512 static avx2::vector half(const vector& of) {
    return avx2::vector(_mm512_extractf32x8_ps(of.lanes, Index));
  }
};

}  // namespace stagecraft::cpu_kernels

#undef STAGECRAFT_AVX2
#undef STAGECRAFT_AVX512

#endif
