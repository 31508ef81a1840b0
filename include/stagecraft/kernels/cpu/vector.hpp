#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "stagecraft/core/element_type.hpp"

/// Marks code that is written for any instruction set. It gets one by being inlined into `Isa::compiled`.
#define STAGECRAFT_INLINE __attribute__((always_inline))

// An instruction set, `Isa`, is a struct like `portable`.
namespace stagecraft::cpu_kernels {

/// One register of floats, or of other 32-bit words.
template <class Isa>
struct floats {
  using raw = typename Isa::raw_floats;
  using raw_bits = typename Isa::raw_bits;

  alignas(sizeof(raw)) raw lanes;

  STAGECRAFT_INLINE floats() : lanes{} {}
  STAGECRAFT_INLINE explicit floats(const raw& value) : lanes(value) {}
  // Not trivial, so that it is passed in memory: functions of different targets disagree about registers.
  // NOLINTNEXTLINE(modernize-use-equals-default)
  STAGECRAFT_INLINE floats(const floats& other) : lanes(other.lanes) {}
  STAGECRAFT_INLINE floats& operator=(const floats&) = default;

  STAGECRAFT_INLINE static floats load(const void* from) {
    const raw value = static_cast<const unaligned*>(from)->lanes;  // clang takes a reference to be aligned.
    return floats(value);
  }
  STAGECRAFT_INLINE void store(void* to) const { static_cast<unaligned*>(to)->lanes = lanes; }

  STAGECRAFT_INLINE floats operator+(const floats& other) const { return floats(lanes + other.lanes); }
  STAGECRAFT_INLINE floats operator-(const floats& other) const { return floats(lanes - other.lanes); }
  STAGECRAFT_INLINE floats operator*(const floats& other) const { return floats(lanes * other.lanes); }
  STAGECRAFT_INLINE floats operator/(const floats& other) const { return floats(lanes / other.lanes); }

  /// Of lanes that each hold two bf16 values.
  STAGECRAFT_INLINE floats first_of_pairs() const { return floats(raw(raw_bits(lanes) << 16)); }
  STAGECRAFT_INLINE floats second_of_pairs() const { return floats(raw(raw_bits(lanes) & 0xffff0000U)); }

  /// Of each byte.
  STAGECRAFT_INLINE floats low_nibbles() const { return floats(raw(raw_bits(lanes) & 0x0f0f0f0fU)); }
  STAGECRAFT_INLINE floats high_nibbles() const { return floats(raw((raw_bits(lanes) >> 4) & 0x0f0f0f0fU)); }

  /// To nearest, and ties to even.
  STAGECRAFT_INLINE floats rounded_to_bf16() const {
    const auto bits = raw_bits(lanes);
    const auto is_nan = raw_bits(lanes != lanes);  // NOLINT(misc-redundant-expression)
    return floats(raw(((bits + 0x7fffU + ((bits >> 16) & 1U)) | is_nan) & 0xffff0000U));
  }

 private:
  struct __attribute__((packed, may_alias)) unaligned {
    raw lanes;
  };
};

/// Vectors that start as zeros. No loop makes them, so they can stay in registers.
template <class Isa, int Count>
class registers {
 public:
  STAGECRAFT_INLINE registers() : registers(std::make_integer_sequence<int, Count>()) {}

  STAGECRAFT_INLINE floats<Isa>& operator[](int index) { return all_[index]; }
  STAGECRAFT_INLINE const floats<Isa>& operator[](int index) const { return all_[index]; }

 private:
  template <int... Indices>
  STAGECRAFT_INLINE explicit registers(std::integer_sequence<int, Indices...> /*all*/)
      : all_{(void(Indices), floats<Isa>())...} {}

  floats<Isa> all_[Count];
};

/// Four bytes, in every lane.
template <class Isa>
STAGECRAFT_INLINE inline floats<Isa> repeat_word(const void* from) {
  float word = 0;
  std::memcpy(&word, from, sizeof(word));
  return Isa::all(word);
}

/// One step of a product, whose lanes each hold a word of `Operand`s.
template <element_type Operand, class Isa>
STAGECRAFT_INLINE inline floats<Isa> add_product(const floats<Isa>& weights, const floats<Isa>& inputs,
                                                 const floats<Isa>& sums) {
  if constexpr (Operand == element_type::bf16) {
    return Isa::fma_pairs(weights, inputs, sums);
  } else {
    return Isa::fma(weights, inputs, sums);
  }
}

template <class Isa>
STAGECRAFT_INLINE inline floats<Isa> load_as(element_type type, const void* from) {
  if (type == element_type::bf16) return Isa::load_bf16(from);
  if (type == element_type::f16) return Isa::load_f16(from);
  return floats<Isa>::load(from);
}

template <class Isa>
STAGECRAFT_INLINE inline void store_as(element_type type, const floats<Isa>& values, void* to) {
  if (type == element_type::bf16) return Isa::store_bf16(values, to);
  if (type == element_type::f16) return Isa::store_f16(values, to);
  values.store(to);
}

template <class Isa>
STAGECRAFT_INLINE inline floats<Isa> round_to(element_type type, const floats<Isa>& values) {
  if (type == element_type::f32) return values;
  std::uint16_t stored[Isa::lanes];
  if (type == element_type::bf16) {
    Isa::store_bf16(values, stored);
    return Isa::load_bf16(stored);
  }
  Isa::store_f16(values, stored);
  return Isa::load_f16(stored);
}

/// 2 ^ x, to about 2 units in the last place. It is 0 below -126.5, and infinite from 127.5.
template <class Isa>
STAGECRAFT_INLINE inline floats<Isa> power_of_two(const floats<Isa>& power) {
  using vector = floats<Isa>;
  using integers = typename Isa::raw_integers;
  const vector x = Isa::min(Isa::all(128), Isa::max(Isa::all(-127), power));
  const auto exponent =
      typename vector::raw_bits(__builtin_convertvector((x + Isa::all(127.5F)).lanes, integers));
  const vector fraction =
      x - vector(__builtin_convertvector(integers(exponent - 127U), typename vector::raw));
  // Fitted to 2 ^ f from -0.5 to 0.5, with the constant term held at 1.
  vector sum = Isa::fma(fraction, Isa::all(1.32647365e-3F), Isa::all(9.67151587e-3F));
  sum = Isa::fma(fraction, sum, Isa::all(5.55073375e-2F));
  sum = Isa::fma(fraction, sum, Isa::all(0.24022242F));
  sum = Isa::fma(fraction, sum, Isa::all(0.693146978F));
  sum = Isa::fma(fraction, sum, Isa::all(1));
  return sum * vector(typename vector::raw(exponent << 23));
}

template <class Body, int... Indices>
STAGECRAFT_INLINE inline void unrolled(const Body& body, std::integer_sequence<int, Indices...> /*all*/) {
  (body(Indices), ...);
}

/// Calls `body(i)` for each `i` below `Count`, without a loop, so that arrays indexed by it stay in
/// registers.
template <int Count, class Body>
STAGECRAFT_INLINE inline void unrolled(const Body& body) {
  unrolled(body, std::make_integer_sequence<int, Count>());
}

}  // namespace stagecraft::cpu_kernels
