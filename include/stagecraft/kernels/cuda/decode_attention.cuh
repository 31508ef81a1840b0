#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>

#include "stagecraft/kernels/cuda/attention_math.cuh"
#include "stagecraft/kernels/cuda/block.cuh"
#include "stagecraft/kernels/cuda/heads.cuh"

/// Attention for one new token in each sequence, with the head-wise work and the cache append before it. A
/// block takes up to 16 queries that share a KV head, and a segment of keys at a time, which it requests
/// before its inputs are ready. Its warps split the segment by keys for the scores, and then by columns for
/// the values, so that each sum runs over the keys in order.
namespace stagecraft {
namespace cuda_kernels {

inline constexpr int decode_warps = 8;
inline constexpr int decode_threads = decode_warps * warp_size;
inline constexpr int decode_queries = 16;
inline constexpr int warp_keys = gpu_layout::key_segment / decode_warps;

/// Sums the first `count` keys of a segment in shared memory; the keys are overwritten. All threads call it.
/// Warp `w` gets columns 16w to 16w + 15, if there are so many.
template <class T, int HeadSize>
__device__ value_sums<T, HeadSize, 16> attend_segment(const T* queries, T* keys, const T* values, int count,
                                                      float scale) {
  using gpu_layout::key_tile;
  static_assert(HeadSize <= decode_warps * 16 && key_tile == 2 * warp_keys);
  constexpr int stride = padded_head<HeadSize>;
  __shared__ __align__(16) float warp_largest[decode_queries][decode_warps];
  const int warp = warp_index();
  const int lane = lane_index();
  const auto tile_largest = [&](int tile, int half) {
    const float* row = warp_largest[(lane / 4) + (half * 8)];
    return fmaxf(row[2 * tile], row[(2 * tile) + 1]);
  };

  const int last_key = count - 1 - (warp * warp_keys);
  const score_tile<T, HeadSize, warp_keys> scores(queries, keys + (warp * warp_keys * stride), scale,
                                                  {last_key, last_key});
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float largest = scores.largest(half);
    if (lane % 4 == 0) warp_largest[(lane / 4) + (half * 8)][warp] = largest;
  }
  __syncthreads();

  float largest[2] = {minus_infinity, minus_infinity};
#pragma unroll
  for (int tile = 0; tile < decode_warps / 2; ++tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (tile <= warp / 2) largest[half] = fmaxf(largest[half], tile_largest(tile, half));
    }
  }
  uint4* const weights = reinterpret_cast<uint4*>(keys) + lane;
#pragma unroll
  for (int step = 0; step < warp_keys / 16; ++step)
    weights[((warp * warp_keys / 16) + step) * warp_size] = scores.weights(step, largest);
  __syncthreads();

  value_sums<T, HeadSize, 16> sums;
  if (warp * 16 >= HeadSize) return sums;
#pragma unroll
  for (int tile = 0; tile < decode_warps / 2; ++tile) {
    if (tile * key_tile >= count) break;
    sums.begin_tile({tile_largest(tile, 0), tile_largest(tile, 1)});
#pragma unroll
    for (int step = tile * key_tile / 16; step < (tile + 1) * key_tile / 16; ++step) {
      sums.add(weights[step * warp_size], values + (step * 16 * stride) + (warp * 16));
    }
  }
  return sums;
}

/// What the segments of one sequence leave for a block's queries.
template <int HeadSize>
struct segment_records {
  static constexpr int size = HeadSize + 2;
  float* first;
  int heads;

  __device__ float* at(int segment, int query) const {
    return first + (((static_cast<std::int64_t>(segment) * heads) + query) * size);
  }

  template <class T>
  __device__ void write(int segment, int query, int half, int first_column,
                        const value_sums<T, HeadSize, 16>& sums) const {
    float* record = at(segment, query);
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      *reinterpret_cast<float2*>(record + first_column + (group * 8) + (lane_index() % 4 * 2)) = {
          sums.sums[group][2 * half], sums.sums[group][(2 * half) + 1]};
    }
    if (first_column == 0 && lane_index() % 4 == 0)
      *reinterpret_cast<float2*>(record + HeadSize) = {sums.largest[half], sums.total_weight[2 * half]};
  }

  /// The result for two neighbouring columns.
  [[nodiscard]] __device__ float2 merge(int segments, int query, int column) const {
    constexpr int together = 8;  // Segments whose loads are in flight at once.
    float largest = minus_infinity;
    float total_weight = 0;
    float2 sum = {0, 0};
    for (int start = 0; start < segments; start += together) {
      float2 parts[together];
      float2 statistics[together];
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const float* record = at(min(start + i, segments - 1), query);
        parts[i] = __ldcg(reinterpret_cast<const float2*>(record + column));
        statistics[i] = __ldcg(reinterpret_cast<const float2*>(record + HeadSize));
      }
#pragma unroll
      for (int i = 0; i < together; ++i) {
        if (start + i >= segments) break;
        const merge_scales scales(largest, statistics[i].x);
        total_weight = scales(total_weight, statistics[i].y);
        sum = {scales(sum.x, parts[i].x), scales(sum.y, parts[i].y)};
      }
    }
    return {normalized(sum.x, total_weight), normalized(sum.y, total_weight)};
  }
};

/// The grid is (KV heads x tiles of queries, sequences, blocks that share a sequence's segments).
template <class T, int HeadSize>
__global__ __launch_bounds__(decode_threads) void decode_attention_kernel(
    const __grid_constant__ decode_attention_call call, const __grid_constant__ batch_view batch,
    float scale) {
  using gpu_layout::key_segment;
  using gpu_layout::key_tile;
  constexpr int stride = padded_head<HeadSize>;
  let_next_kernel_start();
  const head_shape& shape = call.heads.shape;
  const kv_cache_view& cache = call.heads.cache;
  const int sequence = static_cast<int>(blockIdx.y);
  const int position = batch.positions[sequence];
  const int* pages = batch.pages_of(sequence);
  const int segments = (position / key_segment) + 1;
  const int first_segment = static_cast<int>(blockIdx.z);
  if (first_segment >= segments) return;
  const int kv_head = static_cast<int>(blockIdx.x) % shape.kv_heads;
  const int query_offset = static_cast<int>(blockIdx.x) / shape.kv_heads * decode_queries;
  const int first_head = (kv_head * shape.group()) + query_offset;
  const int query_count = min(decode_queries, shape.group() - query_offset);
  const int warp = warp_index();

  T* const keys = reinterpret_cast<T*>(dynamic_shared());
  T* const values = keys + (key_segment * stride);
  T* const queries = values + (key_segment * stride);
  const auto request = [&](int segment) {
    std::int64_t offsets[key_segment / key_tile];
#pragma unroll
    for (int tile = 0; tile < key_segment / key_tile; ++tile) {
      offsets[tile] =
          cache.offset(pages, min((segment * key_segment) + (tile * key_tile), position), kv_head);
    }
#pragma unroll
    for (int tile = 0; tile < key_segment / key_tile; ++tile) {
      const int cached = position - (segment * key_segment) - (tile * key_tile);
      if (cached < 0) break;
      const std::int64_t offset = offsets[tile];
      request_tile<decode_threads, HeadSize>(keys + (tile * key_tile * stride),
                                             static_cast<const T*>(cache.keys) + offset, cached, cached);
      request_tile<decode_threads, HeadSize>(values + (tile * key_tile * stride),
                                             static_cast<const T*>(cache.values) + offset, cached, cached);
    }
  };
  request(first_segment);
  const warp_transform<T, HeadSize> transform(call.heads.transform, position);
  const std::int64_t new_slot = cache.offset(pages, position, kv_head);
  for (int row = query_count + warp; row < decode_queries; row += decode_warps)
    warp_head<T, HeadSize>{}.store(queries + (row * stride));
  const segment_records<HeadSize> records{
      call.partials +
          ((((static_cast<std::int64_t>(batch.first_page[sequence]) * cache.page_tokens / key_segment) +
             sequence) *
                shape.heads +
            first_head) *
           segment_records<HeadSize>::size),
      shape.heads};
  T* const output = call.output.row<T>(sequence) + (first_head * HeadSize);
  wait_for_inputs();

  for (int segment = first_segment; segment < segments; segment += static_cast<int>(gridDim.z)) {
    if (segment != first_segment) {
      __syncthreads();
      request(segment);
    }
    // A warp for each new vector: the queries once, and the key and value with the last segment.
    const int end = query_count + (segment == segments - 1 ? 2 : 0);
    for (int row = (segment == first_segment ? 0 : query_count) + warp; row < end; row += decode_warps) {
      const bool is_query = row < query_count;
      const bool is_value = row > query_count;
      const int head = is_query ? first_head + row : shape.heads + (is_value ? shape.kv_heads : 0) + kv_head;
      warp_head<T, HeadSize> vector;
      vector.load(call.heads.input.row<T>(sequence) + (head * HeadSize));
      if (!is_value) transform.apply(vector, is_query);
      if (is_query) {
        vector.store(queries + (row * stride));
      } else {
        vector.store((is_value ? values : keys) + (position % key_segment * stride));
        if (query_offset == 0) vector.store(static_cast<T*>(is_value ? cache.values : cache.keys) + new_slot);
      }
    }
    finish_copies();
    __syncthreads();

    const auto sums = attend_segment<T, HeadSize>(
        queries, keys, values, min(key_segment, position + 1 - (segment * key_segment)), scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = (lane_index() / 4) + (half * 8);
      if (query >= query_count || warp * 16 >= HeadSize) continue;
      if (segments == 1) {
        sums.store(half, output + (query * HeadSize) + (warp * 16));
      } else {
        records.write(segment, query, half, warp * 16, sums);
      }
    }
  }

  if (segments == 1) return;
  if (!is_last_block(call.arrivals[(sequence * shape.heads) + first_head],
                     min(segments, static_cast<int>(gridDim.z))))
    return;
  for (int index = thread_index() * 2; index < query_count * HeadSize; index += decode_threads * 2) {
    const float2 result = records.merge(segments, index / HeadSize, index % HeadSize);
    *reinterpret_cast<std::uint32_t*>(output + index) = pack<T>(result.x, result.y);
  }
}

}  // namespace cuda_kernels

template <std::same_as<decode_attention_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  require_whole_tiles(call.heads.cache);
  const auto kernel =
      for_heads(call.output.type, call.heads.shape.head_size,
                []<class T, class Size>(T, Size) { return &decode_attention_kernel<T, Size::value>; });
  return [kernel](const Call& bound, const step& on) {
    const head_shape& shape = bound.heads.shape;
    const int query_tiles = shape.kv_heads * ceil_div(shape.group(), decode_queries);
    const int splits = std::clamp(on.queue->processors() / (query_tiles * on.batch.sequences), 1,
                                  ceil_div(on.batch.longest_context, gpu_layout::key_segment));
    on.queue->launch(kernel,
                     {dim3(query_tiles, on.batch.sequences, splits), decode_threads,
                      gpu_layout::decode_attention_bytes(shape.head_size)},
                     bound, on.batch, score_scale(shape));
  };
}

}  // namespace stagecraft
