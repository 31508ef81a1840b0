#pragma once

#ifdef __x86_64__

#include <immintrin.h>

#include <cstdint>

#include "stagecraft/kernels/cpu/vector.hpp"

#define STAGECRAFT_AVX2 __attribute__((target("avx2,fma,f16c")))
#define STAGECRAFT_AVX512 \
  __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))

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

 private:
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
