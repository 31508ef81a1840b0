#pragma once

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/async.cuh"
#include "stagecraft/kernels/cuda/softmax.cuh"

namespace stagecraft::cuda_kernels {

/// The warps of `split_attention_kernel` that compute.
struct split_block {
  static constexpr int warps = 8;
  static constexpr int workers = warps * warp_size;
  static constexpr int threads = workers + (2 * warp_size);
  static constexpr int queries = 16;
  static constexpr int warp_keys = 32;

  __device__ static void sync() { sync_some(1, workers); }
};

/// A block's running sums over one segment. A warp has columns 16w to 16w + 15 of each 128.
template <class T, int HeadSize, class Variant>
class segment_sums {
  using block = split_block;
  static constexpr int tile = gpu_layout::key_tile(HeadSize);
  static constexpr int tile_warps = tile / block::warp_keys;

 public:
  static constexpr int spans = ceil_div(HeadSize, block::warps * 16);

  struct exchange {
    alignas(16) float largest[block::queries][block::warps];
    float2 weight[block::warps][warp_size];
  };

  float sums[spans][2][4] = {};
  row_weights weights;

  __device__ static int column_of(int warp, int span) { return (warp + (span * block::warps)) * 16; }

  /// Leaves the weights of `count` keys in `operands`, and returns each tile's scales for the sums.
  __device__ float4 weigh(const Variant& variant, float scale, const lane_queries& queries,
                          const T* query_rows, const T* keys, int first_key, int count, int warp,
                          exchange& shared, uint4* operands, auto release_keys) {
    const int lane = lane_index();
    const bool active = warp * block::warp_keys < round_up(count, tile);
    score_tile<T, block::warp_keys, Variant> scores{};
    const float unit = scores.unit(scale);
    if (active) {
      const T* query = query_rows + gpu_layout::key_index(lane % 16, lane / 16 * 8, HeadSize);
      const T* key = keys + gpu_layout::key_index((warp * block::warp_keys) + (lane / 16 * 8) + (lane % 8),
                                                  lane / 8 % 2 * 8, HeadSize);
#pragma unroll
      for (int column = 0; column < HeadSize; column += 16) {
        const uint4 a = load_matrices(query + (column * 8));
#pragma unroll
        for (int group = 0; group < block::warp_keys / 8; group += 2) {
          const uint4 b = load_matrices(key + (group * 8 * HeadSize) + (column * 8));
          multiply_add<T>(scores.values[group], a, b.x, b.y);
          multiply_add<T>(scores.values[group + 1], a, b.z, b.w);
        }
      }
      scores.apply(variant, scale, queries, first_key + (warp * block::warp_keys));
      scores.mask(variant, queries, first_key + (warp * block::warp_keys));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float largest = row_max(scores.largest(half, unit));
      if (lane % 4 == 0) shared.largest[(lane / 4) + (half * 8)][warp] = active ? largest : minus_infinity;
    }
    release_keys();
    block::sync();

    // Every warp follows the reference through both tiles, and weighs its keys against their own tile's.
    float scales[2][2];
    float reference[2];
    row_weights moving = weights;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float largest = minus_infinity;
#pragma unroll
        for (int i = 0; i < tile_warps; ++i)
          largest = fmaxf(largest, shared.largest[(lane / 4) + (half * 8)][(part * tile_warps) + i]);
        scales[part][half] = moving.raise(half, largest);
        if (part == 0 || warp >= tile_warps) reference[half] = moving.reference[half];
        weights.reference[half] = moving.reference[half];
      }
    }
    if (active) {
      scores.exponentiate(reference, unit);
      shared.weight[warp][lane] = {scores.weight(0, 0), scores.weight(1, 0)};
      operands[(2 * warp * warp_size) + lane] = scores.operand(0);
      operands[(((2 * warp) + 1) * warp_size) + lane] = scores.operand(1);
    }
    block::sync();
    return {scales[0][0], scales[0][1], scales[1][0], scales[1][1]};
  }

  /// Adds the values of tile `part` of the round, but reads no 16 that lie wholly past `count`.
  __device__ void add(int part, int count, float2 scale, const T* values, int warp, const exchange& shared,
                      const uint4* operands) {
    const int lane = lane_index();
    weights.total[0] = __fmul_rn(weights.total[0], scale.x);
    weights.total[1] = __fmul_rn(weights.total[1], scale.y);
#pragma unroll
    for (int i = 0; i < tile_warps; ++i) {
      const float2 weight = shared.weight[(part * tile_warps) + i][lane];
      weights.total[0] += weight.x;
      weights.total[1] += weight.y;
    }
#pragma unroll
    for (int span = 0; span < spans; ++span) {
      if (column_of(warp, span) >= HeadSize) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[span][i / 4][i % 4] *= i % 4 < 2 ? scale.x : scale.y;
      const T* value = values + gpu_layout::key_index((part * tile) + (lane % 16),
                                                      column_of(warp, span) + (lane / 16 * 8), HeadSize);
#pragma unroll
      for (int step = 0; step < tile / 16; ++step) {
        const uint4 a = operands[(((part * tile / 16) + step) * warp_size) + lane];
        // Their weights are zero, so the first 16 can stand in for them.
        const uint4 b = load_matrices<true>(value + (step * 16 < count ? step * 16 * HeadSize : 0));
        multiply_add<T>(sums[span][0], a, b.x, b.y);
        multiply_add<T>(sums[span][1], a, b.z, b.w);
      }
    }
  }

  /// Gathers each row's total weight from its four lanes.
  __device__ void close() {
    for (float& total : weights.total) total = row_sum(total);
  }

  __device__ void merge(const segment_sums& later) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const merge_scales scales(weights.reference[half], later.weights.reference[half]);
      weights.total[half] = scales(weights.total[half], later.weights.total[half]);
#pragma unroll
      for (int i = 0; i < spans * 4; ++i) {
        float& sum = sums[i / 4][i / 2 % 2][(2 * half) + (i % 2)];
        sum = scales(sum, later.sums[i / 4][i / 2 % 2][(2 * half) + (i % 2)]);
      }
    }
  }

  /// Calls `use(column, sums)` for this lane's part of a row.
  __device__ void each_part(int warp, int half, auto use) const {
#pragma unroll
    for (int span = 0; span < spans; ++span) {
      if (column_of(warp, span) < HeadSize)
        use(column_of(warp, span) + (lane_index() % 4 * 4), own_columns(sums[span], half));
    }
  }
};

}  // namespace stagecraft::cuda_kernels
