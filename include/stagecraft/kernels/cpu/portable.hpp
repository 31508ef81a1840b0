#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "stagecraft/kernels/cpu/vector.hpp"

namespace stagecraft::cpu_kernels {

/// The compiler's own vectors, which it maps to those that every processor of its target has.
struct portable {
  using raw_floats = float __attribute__((vector_size(16)));
  using raw_bits = std::uint32_t __attribute__((vector_size(16)));
  using raw_integers = std::int32_t __attribute__((vector_size(16)));
  using vector = floats<portable>;

  static constexpr int lanes = 4;
  static constexpr int group_rows = 4;
#ifdef __x86_64__
  static constexpr int accumulators = 8;  ///< The registers that a product may keep its sums in.
#else
  static constexpr int accumulators = 16;
#endif
  static constexpr bool multiplies_pairs = false;
  static constexpr int integer_rows = 0;  ///< `group_rows` for 8-bit inputs; 0 if they would gain nothing.

  /// `Routine`, compiled for this instruction set.
  template <auto Routine, class Result, class... Arguments>
  __attribute__((flatten)) static Result compiled(Arguments... arguments) {
    return Routine(arguments...);
  }

  static vector all(float value) { return vector(raw_floats{value, value, value, value}); }

  static vector fma(const vector& a, const vector& b, const vector& c) {
#ifdef __FP_FAST_FMAF
    // Spelt out, or the compiler could fuse it in one kernel and not in another.
    const auto lane = [&](int i) { return __builtin_fmaf(a.lanes[i], b.lanes[i], c.lanes[i]); };
    return vector(raw_floats{lane(0), lane(1), lane(2), lane(3)});
#else
    return (a * b) + c;
#endif
  }

  /// These three give their last argument if a compared value is NaN.
  static vector max(const vector& a, const vector& b) { return if_less(b, a, a, b); }
  static vector min(const vector& a, const vector& b) { return if_less(a, b, a, b); }
  static vector if_less(const vector& a, const vector& b, const vector& then, const vector& otherwise) {
    return vector(a.lanes < b.lanes ? then.lanes : otherwise.lanes);
  }

  static float sum(const vector& of) { return (of.lanes[0] + of.lanes[2]) + (of.lanes[1] + of.lanes[3]); }
  static float largest(const vector& of) {
    const raw_floats all = of.lanes;
    return std::max({all[0], all[1], all[2], all[3]});
  }

  static vector load_bf16(const void* from) { return vector(raw_floats(load_halves(from) << 16)); }
  static void store_bf16(const vector& values, void* to) {
    store_halves(raw_bits(values.rounded_to_bf16().lanes) >> 16, to);
  }

  static vector load_f16(const void* from) {
    const raw_bits bits = load_halves(from);
    const auto size = raw_integers(bits & 0x7fffU);
    const auto normal = raw_bits((size << 13) + (size >= 0x7c00 ? 2 * rebias : rebias));
    const auto subnormal = raw_bits(__builtin_convertvector(size, raw_floats) * 0x1p-24F);
    return vector(raw_floats((size < 0x400 ? subnormal : normal) | ((bits & 0x8000U) << 16)));
  }

  static void store_f16(const vector& values, void* to) {
    const auto bits = raw_bits(values.lanes);
    const raw_bits size = bits & 0x7fffffffU;
    const raw_bits normal = (size - rebias + 0xfffU + ((size >> 13) & 1U)) >> 13;
    // The last bit of a float from 0.5 to 1 is worth as much as that of a subnormal half.
    const raw_bits subnormal = raw_bits(raw_floats(size) + 0.5F) & 0x7ffU;
    raw_bits half = raw_floats(size) < 0x1p-14F ? subnormal : normal;
    half = raw_floats(size) < 65520.0F ? half : raw_bits{} + 0x7c00U;
    half = raw_integers(size) > 0x7f800000 ? raw_bits{} + 0x7e00U : half;
    store_halves(half | ((bits >> 16) & 0x8000U), to);
  }

  /// A byte to each lane, as an integer.
  static vector load_bytes(const std::byte* from) {
    const auto lane = [&](int i) { return static_cast<std::uint32_t>(from[i]); };
    return vector(raw_floats(raw_bits{lane(0), lane(1), lane(2), lane(3)}));
  }

  /// The entries that the lanes' low bits name.
  template <int Bits>
  static vector look_up(const float* table, const vector& indices) {
    const raw_bits at = raw_bits(indices.lanes) & ((1U << Bits) - 1);
    return vector(raw_floats{table[at[0]], table[at[1]], table[at[2]], table[at[3]]});
  }

 private:
  using raw_halves = std::uint16_t __attribute__((vector_size(8)));

  static constexpr int rebias = (127 - 15) << 23;

  static raw_bits load_halves(const void* from) {
    raw_halves halves;
    std::memcpy(&halves, from, sizeof(halves));
    return __builtin_convertvector(halves, raw_bits);
  }
  static void store_halves(raw_bits bits, void* to) {
    const raw_halves halves = __builtin_convertvector(bits, raw_halves);
    std::memcpy(to, &halves, sizeof(halves));
  }
};

}  // namespace stagecraft::cpu_kernels
