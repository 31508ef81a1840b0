#pragma once

#include <concepts>
#include <cstdint>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/cuda/attention_math.cuh"

/// Attention for a ragged batch. A block takes 64 queries of one sequence that share a KV head; query `i` is
/// head `i % group` of the group, at token `i / group`.
namespace stagecraft {
namespace cuda_kernels {

inline constexpr int attention_threads = 4 * warp_size;
inline constexpr int attention_queries = 64;

template <class T, int HeadSize>
__global__ __launch_bounds__(attention_threads) void attention_kernel(
    const __grid_constant__ attention_call call, const __grid_constant__ batch_view batch, float scale) {
  using gpu_layout::key_segment;
  using gpu_layout::key_tile;
  constexpr int tile_elements = key_tile * padded_head<HeadSize>;
  let_next_kernel_start();
  const int kv_head = static_cast<int>(blockIdx.x) % call.shape.kv_heads;
  const int sequence = static_cast<int>(blockIdx.y);
  const int group = call.shape.group();
  const int first_token = batch.first_token[sequence];
  const int queries = (batch.first_token[sequence + 1] - first_token) * group;
  // The queries with the most keys start first.
  const int first_query =
      (ceil_div(queries, attention_queries) - 1 - (static_cast<int>(blockIdx.x) / call.shape.kv_heads)) *
      attention_queries;
  if (first_query < 0) return;
  const int first_position = batch.positions[first_token];
  const int keys = first_position + ((min(first_query + attention_queries, queries) - 1) / group) + 1;
  const int* pages = batch.pages_of(sequence);

  T* const shared = reinterpret_cast<T*>(dynamic_shared());
  const auto tile_of = [&](int first_key) { return shared + (first_key / key_tile % 2 * 2 * tile_elements); };
  const auto request = [&](int first_key) {
    if (first_key >= keys) return;
    const std::int64_t offset = call.cache.offset(pages, first_key, kv_head);
    request_tile<attention_threads, HeadSize>(
        tile_of(first_key), static_cast<const T*>(call.cache.keys) + offset, keys - first_key);
    request_tile<attention_threads, HeadSize>(tile_of(first_key) + tile_elements,
                                              static_cast<const T*>(call.cache.values) + offset,
                                              keys - first_key);
  };

  const auto head_of = [&](const tensor& values, int query) {
    return values.row<T>(first_token + (query / group)) + (((kv_head * group) + (query % group)) * HeadSize);
  };
  const int own_query = first_query + (warp_index() * 16) + (lane_index() / 4);
  const int position[2] = {first_position + (min(own_query, queries - 1) / group),
                           first_position + (min(own_query + 8, queries - 1) / group)};

  wait_for_inputs();
  request(0);
  T* const query_tile = shared + (4 * tile_elements);
  for (int index = thread_index() * 8; index < attention_queries * HeadSize; index += attention_threads * 8) {
    const int row = index / HeadSize;
    copy_async(query_tile + (row * padded_head<HeadSize>)+(index % HeadSize),
               head_of(call.input, min(first_query + row, queries - 1)) + (index % HeadSize));
  }
  const T* const query = query_tile + (warp_index() * 16 * padded_head<HeadSize>);

  value_sums<T, HeadSize, HeadSize> total;
  for (int start = 0; start < keys; start += key_segment) {
    value_sums<T, HeadSize, HeadSize> segment;
    for (int first_key = start; first_key < min(start + key_segment, keys); first_key += key_tile) {
      finish_copies();
      __syncthreads();
      request(first_key + key_tile);
      const score_tile<T, HeadSize, key_tile> scores(query, tile_of(first_key), scale,
                                                     {position[0] - first_key, position[1] - first_key});
      segment.begin_tile({scores.largest(0), scores.largest(1)});
#pragma unroll
      for (int step = 0; step < key_tile / 16; ++step) {
        segment.add(scores.weights(step, segment.largest),
                    tile_of(first_key) + tile_elements + (step * 16 * padded_head<HeadSize>));
      }
    }
    total.merge(segment);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (own_query + (half * 8) < queries) total.store(half, head_of(call.output, own_query + (half * 8)));
  }
}

}  // namespace cuda_kernels

template <std::same_as<attention_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  require_whole_tiles(call.cache);
  const auto kernel = for_heads(call.input.type, call.shape.head_size, []<class T, class Size>(T, Size) {
    return &attention_kernel<T, Size::value>;
  });
  return [kernel](const Call& bound, const step& on) {
    const int query_tiles = ceil_div(on.batch.longest_chunk * bound.shape.group(), attention_queries);
    const int shared_bytes =
        ((4 * gpu_layout::key_tile) + attention_queries) * (bound.shape.head_size + 8) * 2;
    on.queue->launch(
        kernel,
        {dim3(query_tiles * bound.shape.kv_heads, on.batch.sequences), attention_threads, shared_bytes},
        bound, on.batch, score_scale(bound.shape));
  };
}

}  // namespace stagecraft
