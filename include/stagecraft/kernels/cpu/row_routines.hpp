#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <numbers>

#include "stagecraft/kernels/cpu/routines.hpp"
#include "stagecraft/kernels/cpu/vector.hpp"

namespace stagecraft::cpu_kernels {

/// The loops over one row, for any instruction set. `routines` says what each does.
template <class Isa>
struct row_routines {
  using vector = floats<Isa>;
  static constexpr int lanes = Isa::lanes;

  STAGECRAFT_INLINE static void widen(const void* from, element_type type, int count, float* to) {
    const auto* bytes = static_cast<const std::byte*>(from);
    const std::size_t size = size_of(type);
    int i = 0;
    for (; i + lanes <= count; i += lanes) load_as<Isa>(type, bytes + (i * size)).store(to + i);
    if (i < count) {
      float last[lanes] = {};
      std::memcpy(last, bytes + (i * size), (count - i) * size);
      load_as<Isa>(type, last).store(to + i);
      i += lanes;
    }
    for (; i % chunk_columns != 0; i += lanes) vector().store(to + i);
  }

  STAGECRAFT_INLINE static void narrow(const float* from, int count, element_type type, void* to,
                                       std::size_t chunk_stride) {
    int i = 0;
    for (; i + lanes <= count; i += lanes)
      store_as(type, vector::load(from + i), place(to, i, type, chunk_stride));
    if (i == count) return;
    float last[lanes];
    store_as(type, vector::load(from + i), last);
    std::memcpy(place(to, i, type, chunk_stride), last, (count - i) * size_of(type));
  }

  STAGECRAFT_INLINE static void round(float* values, int count, element_type type) {
    for (int i = 0; i < count; i += lanes) round_to(type, vector::load(values + i)).store(values + i);
  }

  STAGECRAFT_INLINE static void add(float* values, const float* others, int count, element_type type) {
    for (int i = 0; i < count; i += lanes)
      (round_to(type, vector::load(values + i)) + vector::load(others + i)).store(values + i);
  }

  STAGECRAFT_INLINE static void activate(float* values, const float* partners, int count, activation function,
                                         element_type type) {
    for (int i = 0; i < count; i += lanes) {
      vector result = activated(round_to(type, vector::load(values + i)), function);
      if (partners != nullptr) result = result * round_to(type, vector::load(partners + i));
      result.store(values + i);
    }
  }

  STAGECRAFT_INLINE static void normalise(float* values, int count, const float* weight, const float* bias,
                                          float epsilon, bool centred, element_type type) {
    vector mean;
    if (centred) {
      for (int i = 0; i < count; i += lanes) mean = mean + vector::load(values + i);
      const float middle = Isa::sum(mean) / static_cast<float>(count);
      std::fill(values + count, values + round_up(count, lanes), middle);
      mean = Isa::all(middle);
    }
    vector squares;
    for (int i = 0; i < count; i += lanes) {
      const vector distance = vector::load(values + i) - mean;
      squares = Isa::fma(distance, distance, squares);
    }
    const vector scale = Isa::all(1 / std::sqrt((Isa::sum(squares) / static_cast<float>(count)) + epsilon));
    for (int i = 0; i < count; i += lanes) {
      const vector shift = bias != nullptr ? vector::load(bias + i) : vector();
      round_to(type, Isa::fma((vector::load(values + i) - mean) * scale, vector::load(weight + i), shift))
          .store(values + i);
    }
  }

  STAGECRAFT_INLINE static void rotate(float* values, const float* partners, const float* cosines,
                                       const float* sines, int count, element_type type) {
    for (int i = 0; i < count; i += lanes) {
      const vector turned = vector::load(partners + i) * vector::load(sines + i);
      round_to(type, Isa::fma(vector::load(values + i), vector::load(cosines + i), turned)).store(values + i);
    }
  }

  STAGECRAFT_INLINE static void blend(float* values, float keep, const float* others, float take, int count) {
    for (int i = 0; i < count; i += lanes)
      Isa::fma(vector::load(values + i), Isa::all(keep), vector::load(others + i) * Isa::all(take))
          .store(values + i);
  }

  STAGECRAFT_INLINE static softmax_part exponentiate(const float* scores, int count, float scale,
                                                     element_type type, std::byte* to,
                                                     std::size_t chunk_stride) {
    vector most = Isa::all(-INFINITY);
    for (int i = 0; i < count; i += 2 * lanes)
      most = Isa::max(Isa::max(vector::load(scores + i), vector::load(scores + i + lanes)), most);
    const float top = Isa::largest(most);
    const vector reference = Isa::all(top == -INFINITY ? 0 : top);
    vector total;
    for (int i = 0; i < count; i += lanes) {
      const vector weights = power_of_two((vector::load(scores + i) - reference) * Isa::all(scale));
      total = total + weights;
      store_as(type, weights, place(to, i, type, chunk_stride));
    }
    return {top * scale, Isa::sum(total)};
  }

  STAGECRAFT_INLINE static float largest(const float* values, int count) {
    vector most = Isa::all(-INFINITY);
    vector poison;  // Turns to NaN at a NaN, and stays finite otherwise.
    int i = 0;
    for (; i + lanes <= count; i += lanes) {
      const vector next = vector::load(values + i);
      most = Isa::max(next, most);
      poison = poison + Isa::min(Isa::all(1), Isa::max(vector(), next));
    }
    if (std::isnan(Isa::sum(poison))) return NAN;
    float top = Isa::largest(most);
    for (; i < count; ++i) top = std::isnan(values[i]) ? values[i] : std::max(top, values[i]);
    return top;
  }

  STAGECRAFT_INLINE static float mass(const float* values, int count, float least, float top, float scale) {
    vector total;
    for (int i = 0; i < count; i += lanes) {
      float last[lanes];
      if (i + lanes > count)
        std::copy(values + i, values + count, std::fill_n(last, i + lanes - count, -INFINITY));
      const vector next = vector::load(i + lanes > count ? last : values + i);
      // The largest weighs 1 even if it is infinite.
      const vector weight = Isa::if_less(next, Isa::all(top),
                                         power_of_two((next - Isa::all(top)) * Isa::all(scale)), Isa::all(1));
      total = total + Isa::if_less(next, Isa::all(least), vector(), weight);
    }
    return Isa::sum(total);
  }

 private:
  STAGECRAFT_INLINE static std::byte* place(void* row, unsigned column, element_type type,
                                            std::size_t chunk_stride) {
    return static_cast<std::byte*>(row) + (column / chunk_columns * chunk_stride) +
           (column % chunk_columns * size_of(type));
  }

  STAGECRAFT_INLINE static vector activated(const vector& x, activation function) {
    constexpr float minus_log2e = -std::numbers::log2e_v<float>;
    if (function.kind == activation::identity) return x;
    if (function.kind == activation::relu) return Isa::max(vector(), x);
    const vector one = Isa::all(1);
    if (function.kind == activation::gelu) {
      // The tail of the normal distribution, to 1e-7: Abramowitz and Stegun, 26.2.17.
      const vector t = one / Isa::fma(Isa::max(x, vector() - x), Isa::all(0.2316419F), one);
      vector tail = Isa::fma(t, Isa::all(1.330274429F), Isa::all(-1.821255978F));
      tail = Isa::fma(t, tail, Isa::all(1.781477937F));
      tail = Isa::fma(t, tail, Isa::all(-0.356563782F));
      tail = Isa::fma(t, tail, Isa::all(0.319381530F));
      tail = tail * t * Isa::all(0.398942280F) * power_of_two(x * x * Isa::all(minus_log2e / 2));
      return x * Isa::if_less(x, vector(), tail, one - tail);
    }
    vector logit = x;
    if (function.kind == activation::gelu_tanh)
      logit = Isa::all(1.59576912F) * x * Isa::fma(Isa::all(0.044715F) * x, x, one);
    return x / (one + power_of_two(logit * Isa::all(minus_log2e)));
  }
};

}  // namespace stagecraft::cpu_kernels
