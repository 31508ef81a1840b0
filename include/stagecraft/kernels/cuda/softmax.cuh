#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/kernels/common/attention_variants.hpp"
#include "stagecraft/kernels/cuda/warp.cuh"

/// The arithmetic of attention, written once so that a query gets the same bits from every kernel. A warp
/// holds 16 queries as the rows of its accumulators, and each lane a part of two of them: its halves.
namespace stagecraft::cuda_kernels {

inline constexpr float minus_infinity = -INFINITY;
inline constexpr float log2_e = 1.44269504F;

__device__ inline float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

/// What to subtract from base-2 scores. While all are masked, anything finite gives them a weight of 0.
__device__ inline float finite_reference(float reference) {
  return reference == minus_infinity ? 0 : reference;
}

/// The two queries that a lane has a part of.
struct lane_queries {
  int head[2];
  int position[2];
};

/// The products of a warp's queries and `Keys` keys, on their way to being weights.
template <class T, int Keys, class Variant>
struct score_tile {
  float values[Keys / 8][4];

  /// What turns `values` into base-2 scores. Without a hook the scale is folded in here.
  __device__ static float unit(float scale) {
    return changes_scores<Variant> ? log2_e : __fmul_rn(scale, log2_e);
  }

  __device__ void apply([[maybe_unused]] const Variant& variant, [[maybe_unused]] float scale,
                        [[maybe_unused]] const lane_queries& queries, [[maybe_unused]] int first_key) {
    if constexpr (changes_scores<Variant>) {
      const int own_key = first_key + (lane_index() % 4 * 2);
      const float distance[2] = {static_cast<float>(own_key - queries.position[0]),
                                 static_cast<float>(own_key - queries.position[1])};
      each([&](float& value, int half, int key) {
        value =
            variant.score(__fmul_rn(value, scale), {queries.head[half], queries.position[half], own_key + key,
                                                    distance[half] + static_cast<float>(key)});
      });
    }
  }

  __device__ void mask(const Variant& variant, const lane_queries& queries, int first_key) {
    const int own_key = first_key + (lane_index() % 4 * 2);
    const int first[2] = {first_key_of(variant, queries.position[0]),
                          first_key_of(variant, queries.position[1])};
    const bool whole = min(queries.position[0], queries.position[1]) >= first_key + Keys - 1 &&
                       (!hides_old_keys<Variant> || max(first[0], first[1]) <= first_key);
    if (__all_sync(all_lanes, static_cast<int>(whole)) != 0) return;
    each([&](float& value, int half, int key) {
      if (key > queries.position[half] - own_key || (hides_old_keys<Variant> && key < first[half] - own_key))
        value = minus_infinity;
    });
  }

  /// The largest base-2 score in this lane's part of a row.
  [[nodiscard]] __device__ float largest(int half, float unit) const {
    float pair[2] = {values[0][2 * half], values[0][(2 * half) + 1]};
#pragma unroll
    for (int group = 1; group < Keys / 8; ++group) {
      pair[0] = fmaxf(pair[0], values[group][2 * half]);
      pair[1] = fmaxf(pair[1], values[group][(2 * half) + 1]);
    }
    return __fmul_rn(fmaxf(pair[0], pair[1]), unit);
  }

  __device__ void exponentiate(const float (&reference)[2], float unit) {
    const float offset[2] = {-finite_reference(reference[0]), -finite_reference(reference[1])};
    each([&](float& value, int half, int /*key*/) { value = power_of_two(fmaf(value, unit, offset[half])); });
  }

  /// This lane's part of a row's weights for the 32 keys of `run`.
  [[nodiscard]] __device__ float weight(int half, int run) const {
    float sum = values[4 * run][2 * half];
#pragma unroll
    for (int i = 1; i < 8; ++i) sum += values[(4 * run) + (i / 2)][(2 * half) + (i % 2)];
    return sum;
  }

  /// The weights of 16 keys, as the first operand of a product.
  [[nodiscard]] __device__ uint4 operand(int step) const {
    const float (&low)[4] = values[2 * step];
    const float (&high)[4] = values[(2 * step) + 1];
    return {pack<T>(low[0], low[1]), pack<T>(low[2], low[3]), pack<T>(high[0], high[1]),
            pack<T>(high[2], high[3])};
  }

 private:
  __device__ void each(auto change) {
#pragma unroll
    for (int group = 0; group < Keys / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) change(values[group][i], i / 2, (group * 8) + (i % 2));
    }
  }
};

/// For each half: the score that weights are relative to, and the sum of those weights.
struct row_weights {
  float reference[2] = {minus_infinity, minus_infinity};
  float total[2] = {0, 0};

  /// The reference moves only when a weight would pass 2^8, which is rare.
  [[nodiscard]] __device__ bool outgrown(int half, float largest) const {
    return largest > reference[half] + 8;
  }

  /// Call before each tile; returns what the row's sums must be multiplied by.
  __device__ float raise(int half, float largest) {
    const bool moves = outgrown(half, largest);
    const float scale = moves ? power_of_two(__fsub_rn(reference[half], largest)) : 1;
    if (moves) reference[half] = largest;
    total[half] = __fmul_rn(total[half], scale);
    return scale;
  }
};

/// Adds a segment to the segments before it.
struct merge_scales {
  float before;
  float segment;

  /// Raises `reference` to cover the segment.
  __device__ merge_scales(float& reference, float segment_reference) {
    const float both = fmaxf(reference, segment_reference);
    before = power_of_two(__fsub_rn(reference, finite_reference(both)));
    segment = power_of_two(__fsub_rn(segment_reference, finite_reference(both)));
    reference = both;
  }
  __device__ float operator()(float earlier, float part) const {
    return fmaf(part, segment, __fmul_rn(earlier, before));
  }
};

/// What a query's sums are multiplied by at the end.
template <class Variant>
__device__ float final_scale([[maybe_unused]] const Variant& variant, [[maybe_unused]] int head,
                             [[maybe_unused]] float reference, float total) {
  if constexpr (has_sink<Variant>)
    total += power_of_two(fmaf(variant.sink(head), log2_e, -finite_reference(reference)));
  return total == 0 ? 0 : __fdividef(1, total);
}

/// A lane's four neighbouring results among 16 columns; see `gpu_layout::value_column`.
__device__ inline float4 own_columns(const float (*sums)[4], int half) {
  return {sums[0][2 * half], sums[0][(2 * half) + 1], sums[1][2 * half], sums[1][(2 * half) + 1]};
}

template <class T>
__device__ void store_scaled(T* target, const float4& sums, float scale) {
  *reinterpret_cast<uint2*>(target) = {pack<T>(sums.x * scale, sums.y * scale),
                                       pack<T>(sums.z * scale, sums.w * scale)};
}

}  // namespace stagecraft::cuda_kernels
