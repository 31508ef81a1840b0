#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/warp.cuh"

/// The arithmetic of attention, written once so that a query gets the same bits from every kernel. A warp
/// holds 16 queries as the rows of its accumulators. Scores are in base 2.
namespace stagecraft::cuda_kernels {

inline constexpr float minus_infinity = -INFINITY;

/// Elements between the rows of a tile in shared memory; the padding spreads them over the banks.
template <int HeadSize>
inline constexpr int padded_head = HeadSize + 8;

inline float score_scale(const head_shape& shape) {
  return static_cast<float>(std::numbers::log2e / std::sqrt(static_cast<double>(shape.head_size)));
}

inline void require_whole_tiles(const kv_cache_view& cache) {
  require(cache.page_tokens % gpu_layout::key_tile == 0,
          "attention: a page has {} tokens; the cuda back end needs a multiple of {}", cache.page_tokens,
          gpu_layout::key_tile);
}

/// 2^(score - largest), which is 0 for a masked score even if all are masked.
__device__ inline float weight_of(float score, float largest) {
  float weight = 0;
  asm("ex2.approx.ftz.f32 %0, %1;"
      : "=f"(weight)
      : "f"(__fsub_rn(score, largest == minus_infinity ? 0 : largest)));
  return weight;
}

/// Starts copying a tile's rows below `valid` from the cache. The rest become zeros, since a page's unused
/// rows may hold NaN; but row `skip` is left alone.
template <int Threads, int HeadSize, class T>
__device__ void request_tile(T* tile, const T* source, int valid, int skip = -1) {
  constexpr int parts = HeadSize / 8;
  static_assert(Threads % parts == 0);
  const int own_row = thread_index() / parts;
  tile += (own_row * padded_head<HeadSize>)+(thread_index() % parts * 8);
  source += thread_index() * 8;
#pragma unroll
  for (int row = 0; row < gpu_layout::key_tile; row += Threads / parts) {
    if (row != skip - own_row)
      copy_async(tile + (row * padded_head<HeadSize>), source + (row * HeadSize), row < valid - own_row);
  }
}

/// The scores of a warp's queries against `Keys` keys.
template <class T, int HeadSize, int Keys>
struct score_tile {
  float scores[Keys / 8][4] = {};

  /// Both are in shared memory. `last_key` is the last of these keys that each of this lane's two rows may
  /// see.
  __device__ score_tile(const T* queries, const T* keys, float scale, const int (&last_key)[2]) {
    const T* query_row = queries + (lane_index() % 16 * padded_head<HeadSize>)+(lane_index() / 16 * 8);
    const T* row = keys + (lane_index() % 8 * padded_head<HeadSize>)+(lane_index() / 8 * 8);
#pragma unroll
    for (int step = 0; step < HeadSize / 16; step += 2) {
      const uint4 query[2] = {load_matrices(query_row + (step * 16)),
                              load_matrices(query_row + (step * 16) + 16)};
#pragma unroll
      for (int group = 0; group < Keys / 8; ++group) {
        const uint4 key = load_matrices(row + (group * 8 * padded_head<HeadSize>)+(step * 16));
        multiply_add<T>(scores[group], query[0], key.x, key.y);
        multiply_add<T>(scores[group], query[1], key.z, key.w);
      }
    }
#pragma unroll
    for (int group = 0; group < Keys / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool seen = (group * 8) + (lane_index() % 4 * 2) + (i % 2) <= last_key[i / 2];
        scores[group][i] = seen ? __fmul_rn(scores[group][i], scale) : minus_infinity;
      }
    }
  }

  [[nodiscard]] __device__ float largest(int half) const {
    float value = minus_infinity;
#pragma unroll
    for (const auto& group : scores) value = fmaxf(value, fmaxf(group[2 * half], group[(2 * half) + 1]));
    return row_max(value);
  }

  /// The weights of 16 keys, as the first operand of a product.
  [[nodiscard]] __device__ uint4 weights(int step, const float (&largest)[2]) const {
    const auto pair = [&](int group, int half) {
      return pack<T>(weight_of(scores[group][2 * half], largest[half]),
                     weight_of(scores[group][(2 * half) + 1], largest[half]));
    };
    return {pair(2 * step, 0), pair(2 * step, 1), pair((2 * step) + 1, 0), pair((2 * step) + 1, 1)};
  }
};

/// Scales for adding a segment to the segments before it.
struct merge_scales {
  float before;
  float segment;

  /// Raises `largest` to cover the segment.
  __device__ merge_scales(float& largest, float segment_largest) {
    const float both = fmaxf(largest, segment_largest);
    before = weight_of(largest, both);
    segment = weight_of(segment_largest, both);
    largest = both;
  }
  __device__ float operator()(float total, float part) const {
    return fmaf(part, segment, __fmul_rn(total, before));
  }
};

__device__ inline float normalized(float sum, float total_weight) {
  return __fmul_rn(sum, __frcp_rn(total_weight));
}

/// The weighted sum of `Columns` of the values' columns, over one segment.
template <class T, int HeadSize, int Columns>
struct value_sums {
  float sums[Columns / 8][4] = {};
  float total_weight[4] = {};  ///< An accumulator too: the weights times a column of ones.
  float largest[2] = {minus_infinity, minus_infinity};

  /// Call before each tile of keys, with the largest scores in it.
  __device__ void begin_tile(const float (&tile_largest)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = merge_scales(largest[half], tile_largest[half]).before;
#pragma unroll
      for (int i = 2 * half; i < (2 * half) + 2; ++i) {
        total_weight[i] *= scale;
#pragma unroll
        for (auto& group : sums) group[i] *= scale;
      }
    }
  }

  /// Adds 16 keys' values.
  __device__ void add(const uint4& weights, const T* values) {
    const T* row = values + (lane_index() % 16 * padded_head<HeadSize>)+(lane_index() / 16 * 8);
#pragma unroll
    for (int group = 0; group < Columns / 8; group += 2) {
      const uint4 value = load_matrices<true>(row + (group * 8));
      multiply_add<T>(sums[group], weights, value.x, value.y);
      multiply_add<T>(sums[group + 1], weights, value.z, value.w);
    }
    multiply_add<T>(total_weight, weights, pack<T>(1, 1), pack<T>(1, 1));
  }

  __device__ void merge(const value_sums& segment) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const merge_scales scales(largest[half], segment.largest[half]);
#pragma unroll
      for (int i = 2 * half; i < (2 * half) + 2; ++i) {
        total_weight[i] = scales(total_weight[i], segment.total_weight[i]);
#pragma unroll
        for (int group = 0; group < Columns / 8; ++group)
          sums[group][i] = scales(sums[group][i], segment.sums[group][i]);
      }
    }
  }

  /// Stores the result of one of this lane's two rows.
  __device__ void store(int half, T* row) const {
    const float total = total_weight[2 * half];
#pragma unroll
    for (int group = 0; group < Columns / 8; ++group) {
      *reinterpret_cast<std::uint32_t*>(row + (group * 8) + (lane_index() % 4 * 2)) =
          pack<T>(normalized(sums[group][2 * half], total), normalized(sums[group][(2 * half) + 1], total));
    }
  }
};

}  // namespace stagecraft::cuda_kernels
