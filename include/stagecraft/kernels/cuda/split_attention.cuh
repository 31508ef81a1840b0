#pragma once

#include <algorithm>
#include <cstdint>

#include "stagecraft/kernels/cuda/heads.cuh"
#include "stagecraft/kernels/cuda/kv_ring.cuh"
#include "stagecraft/kernels/cuda/query_tile.cuh"
#include "stagecraft/kernels/cuda/segment_records.cuh"
#include "stagecraft/kernels/cuda/segment_sums.cuh"

/// Attention for 16 queries at a time, on mma.sync: decode on every GPU, and prefill on those without wgmma.
/// One warp fetches rounds of up to two key tiles. Eight more split a round by keys for the scores, and then
/// by columns for the values, so that each sum still runs over the keys in order. In decode, several blocks
/// may share a sequence's segments, and the last to finish merges them.
namespace stagecraft::cuda_kernels {

struct split_geometry {
  float scale = 0;
  int round_keys = 0;
  int slots = 0;
  bool appends = false;   ///< The call is a `decode_attention_call`.
  int prefetch_keys = 0;  ///< How many to bring into L2 while the kernel before still runs.
};

/// The segments that one of `splits` blocks takes: one each if there are enough blocks, else about equal
/// keys.
struct segment_share {
  int all_begin;
  int all_end;
  int begin;
  int end;

  segment_share() = default;
  __device__ segment_share(const query_tile& tile, int split, int splits)
      : all_begin(gpu_layout::segment_of(tile.first_key)),
        all_end(gpu_layout::segment_of(tile.end_key - 1) + 1) {
    const int keys = ceil_div(tile.end_key - tile.first_key, splits);
    const auto start_of = [&](int index) {
      const bool one_each = all_end - all_begin <= splits;
      return min(one_each || index == 0 ? all_begin + index
                                        : gpu_layout::segment_of(tile.first_key + (index * keys) - 1) + 1,
                 all_end);
    };
    begin = start_of(split);
    end = start_of(split + 1);
  }
  [[nodiscard]] __device__ bool is_all() const { return end - begin == all_end - all_begin; }
};

/// The grid is (KV heads x tiles of queries, sequences, blocks that share the segments).
template <class T, int HeadSize, class Variant>
__global__ __launch_bounds__(split_block::threads, HeadSize <= 128 ? 2 : 1) void split_attention_kernel(
    const __grid_constant__ decode_attention_call<Variant> call, const __grid_constant__ batch_view batch,
    const __grid_constant__ split_geometry geometry) {
  using block = split_block;
  using sums_type = segment_sums<T, HeadSize, Variant>;
  using gpu_layout::segment_start;
  constexpr int key_tile = gpu_layout::key_tile(HeadSize);
  __shared__ ring_barriers::storage barriers;
  __shared__ typename sums_type::exchange exchange;
  __shared__ uint4 added[2][HeadSize / 8];  // The new key and value, in the order of a row of the cache.
  __shared__ bool merges;
  // These are the same for the whole block, and here they take no registers.
  __shared__ query_tile tile;
  __shared__ segment_share share;
  __shared__ segment_records<HeadSize> records;
  let_next_kernel_start();
  const head_shape& shape = call.shape;
  const int sequence = static_cast<int>(blockIdx.y);
  const query_tile own_tile = query_tile::make(batch, shape, call.variant, key_tile, sequence,
                                               static_cast<int>(blockIdx.x) % shape.kv_heads,
                                               static_cast<int>(blockIdx.x) / shape.kv_heads, block::queries);
  if (own_tile.count <= 0) return;
  const segment_share own_share(own_tile, static_cast<int>(blockIdx.z), static_cast<int>(gridDim.z));
  if (own_share.begin == own_share.end) return;
  if (thread_index() == 0) {
    tile = own_tile;
    share = own_share;
  }
  const int* pages = batch.pages_of(sequence);
  const int warp = warp_index();
  const int lane = lane_index();

  T* const query_rows = reinterpret_cast<T*>(dynamic_shared());
  uint4* const operands = reinterpret_cast<uint4*>(query_rows + (block::queries * HeadSize));
  kv_ring<T, HeadSize> ring(reinterpret_cast<T*>(operands) + (block::queries * geometry.round_keys), barriers,
                            block::warps, geometry.slots, geometry.round_keys);
  if (geometry.appends) {
    for (int i = thread_index(); i < block::queries * HeadSize / 8; i += block::threads)
      reinterpret_cast<uint4*>(query_rows)[i] = {0, 0, 0, 0};
  }
  __syncthreads();

  // Rounds end at multiples of their size, so none crosses the end of a segment.
  const int begin_key = max(segment_start(share.begin), tile.first_key);
  const int end_key = min(segment_start(share.end), tile.end_key);
  const auto round_end = [&](int key) { return min((key | (geometry.round_keys - 1)) + 1, end_key); };

  if (warp == block::warps) {
    const int cached = tile.length - (geometry.appends ? 1 : 0);
    if (!geometry.appends) {
      for (const void* pool : {call.cache.keys, call.cache.values})
        ring.prefetch(call.cache, {pool, pages, tile.kv_head, begin_key,
                                   min(end_key - begin_key, geometry.prefetch_keys)});
    }
#pragma unroll 1
    for (int key = begin_key, item = 0; key < end_key; item ^= 1) {
      const int rows = round_up(round_end(key) - key, key_tile);
      ring.template push<false>(call.cache,
                                {item == 0 ? call.cache.keys : call.cache.values, pages, tile.kv_head, key,
                                 min(rows, cached - key), geometry.appends},
                                rows, gridDim.x == shape.kv_heads,
                                geometry.appends || key != begin_key || item == 1);
      if (item == 1) key = round_end(key);
    }
    return finish_copies();
  }

  // In a fused decode, the last two warps make the new key and value.
  using transform_type = warp_transform<T, ceil_div(HeadSize, 64)>;
  const bool adds_row = geometry.appends && end_key == tile.end_key && warp >= block::warps - 2;
  const bool is_value = warp == block::warps - 1;
  const transform_type transform(call.transform, HeadSize, tile.first_position,
                                 batch.planned_length(sequence));
  const auto add_row = [&](T* run, int row) {
    if (lane < HeadSize / 8)
      *reinterpret_cast<uint4*>(run + gpu_layout::key_index(row, lane * 8, HeadSize)) = added[is_value][lane];
  };
  if (warp == 0 && !share.is_all()) {
    const auto found =
        segment_records<HeadSize>::of(call.partials, shape.heads, batch.positions, tile.first_token);
    if (lane == 0) records = found;
  }
  const lane_queries queries = tile.of_lane(0);
  const T* const input = call.input.template row<T>(tile.first_token);
  const int first_head = tile.head_of(0);
  T* const cache_run = static_cast<T*>(is_value ? call.cache.values : call.cache.keys) +
                       call.cache.offset(pages, tile.first_position / 8 * 8, tile.kv_head);
  wait_for_inputs();

  if (geometry.appends) {
    typename transform_type::head vector{};
    if (adds_row)
      vector =
          transform.load(input + ((shape.heads + (is_value ? shape.kv_heads : 0) + tile.kv_head) * HeadSize));
#pragma unroll 1
    for (int row = warp; row < tile.count; row += block::warps) {
      auto query = transform.load(input + ((first_head + row) * HeadSize));
      transform.apply(query, true);
      transform.store_cached(query, query_rows, row, false);
    }
    if (adds_row) {
      if (!is_value) transform.apply(vector, false);
      transform.store(vector, reinterpret_cast<T*>(added[is_value]),
                      [&](unsigned column) { return is_value ? gpu_layout::value_column(column) : column; });
      __syncwarp();
      if (tile.first_query == 0) add_row(cache_run, tile.first_position % 8);
    }
  } else if (warp < 2) {
    tile.request<HeadSize>(query_rows + (warp * 8 * HeadSize), call.input, warp * 8);
    finish_copies();
  }

  sums_type total;
  sums_type segment;
  int index = share.begin;
#pragma unroll 1
  for (int key = begin_key; key < end_key;) {
    const int next_key = round_end(key);
    const ring_cursor keys = ring.take();
    const ring_cursor values = ring.take();
    if (adds_row && next_key == end_key) {
      const ring_cursor own = is_value ? values : keys;
      ring.wait(own);
      add_row(ring.data(own), end_key - 1 - key);
    }
    ring.wait(keys);
    block::sync();
    const float4 scales =
        segment.weigh(call.variant, geometry.scale, queries, query_rows, ring.data(keys), key, next_key - key,
                      warp, exchange, operands, [&] { ring.release(keys); });
    ring.wait(values);
    segment.add(0, {scales.x, scales.y}, ring.data(values), warp, exchange, operands);
    if (next_key - key > key_tile)
      segment.add(1, {scales.z, scales.w}, ring.data(values), warp, exchange, operands);
    ring.release(values);
    key = next_key;
    if (key < end_key && key < segment_start(index + 1)) continue;

    segment.close();
    if (!share.is_all()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if ((lane / 4) + (half * 8) >= tile.count) continue;
        float* const record = records.at(index, queries.head[half]);
        segment.each_part(warp, half, [&](int column, const float4& sums) {
          *reinterpret_cast<float4*>(record + column) = sums;
        });
        if (warp == 0 && lane % 4 == 0)
          *reinterpret_cast<float2*>(record + HeadSize) = {segment.weights.reference[half],
                                                           segment.weights.total[half]};
      }
    } else if (index == share.begin) {
      total = segment;
    } else {
      total.merge(segment);
    }
    segment = {};
    ++index;
  }

  if (share.is_all()) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if ((lane / 4) + (half * 8) >= tile.count) continue;
      const float scale = final_scale(call.variant, queries.head[half], total.weights.reference[half],
                                      total.weights.total[half]);
      T* const output =
          call.output.template row<T>(tile.first_token + queries.position[half] - tile.first_position) +
          (queries.head[half] * HeadSize);
      total.each_part(warp, half,
                      [&](int column, const float4& sums) { store_scaled(output + column, sums, scale); });
    }
    return;
  }
  block::sync();
  if (thread_index() == 0)
    merges = is_last_arrival(call.counters[(sequence * shape.heads) + tile.head_of(0)],
                             share.end - share.begin, share.all_end - share.all_begin);
  block::sync();
  if (!merges) return;
  constexpr int spans = ceil_div(HeadSize, 2 * warp_size);
#pragma unroll 1
  for (int i = warp; i < tile.count * spans; i += block::warps) {
    const int head = tile.head_of(0) + (i / spans);
    const int column = ((i % spans * warp_size) + lane) * 2;
    const auto [sums, reference, weight] =
        records.merge(share.all_begin, share.all_end, head, min(column, HeadSize - 2));
    const float scale = final_scale(call.variant, head, reference, weight);
    T* const output = call.output.template row<T>(tile.first_token) + (head * HeadSize);
    if (column < HeadSize)
      *reinterpret_cast<std::uint32_t*>(output + column) = pack<T>(sums.x * scale, sums.y * scale);
  }
}

template <class T, int HeadSize, class Variant>
void launch_split_attention(const decode_attention_call<Variant>& call, bool appends, const batch_view& batch,
                            launcher& queue) {
  using block = split_block;
  constexpr int key_tile = gpu_layout::key_tile(HeadSize);
  constexpr int longest_share = 4096;  // Keys; longer would leave a ragged batch waiting for one block.
  const int tiles = call.shape.kv_heads * ceil_div(batch.longest_chunk * call.shape.group(), block::queries);
  const int context = std::max(batch.longest_context, 1);
  // On an H100 at 16 x 4096, head size 32 takes 27 us with two blocks a processor, and 32 with one.
  const int wanted_blocks = queue.processors() * (HeadSize <= 32 ? 2 : 1);
  int splits = 1;
  if (batch.longest_chunk == 1 && call.partials != nullptr) {
    splits = std::clamp(std::max(wanted_blocks / (tiles * batch.sequences), context / longest_share), 1,
                        std::min(gpu_layout::segment_of(context - 1) + 1, 1024));
  }

  // Blocks that have a processor to themselves take its memory. More than that run in twos.
  constexpr int static_bytes = 4 * 1024;
  const bool alone = std::int64_t{tiles} * batch.sequences * splits <= queue.processors();
  const bool streams = context > splits * 2 * key_tile;
  const int room = ((alone ? queue.shared_bytes() : (queue.shared_bytes() - 1024) / 2)) - static_bytes;
  const auto bytes = [](int round_keys, int slots) {
    return 2 * ((block::queries * (HeadSize + round_keys)) + (slots * round_keys * HeadSize));
  };
  // A prefetch takes 16 x 1024 from 26.2 us to 23.9, but only adds traffic when blocks queue.
  split_geometry geometry{call.score_scale(), 2 * key_tile, 2, appends, alone ? 512 : 0};
  if (bytes(geometry.round_keys, 2) > room || (streams && bytes(geometry.round_keys, 4) > room))
    geometry.round_keys = key_tile;
  while (context > splits * geometry.round_keys && geometry.slots < ring_barriers::most_slots &&
         bytes(geometry.round_keys, geometry.slots + 1) <= room)
    ++geometry.slots;
  queue.launch(
      split_attention_kernel<T, HeadSize, Variant>,
      {dim3(tiles, batch.sequences, splits), block::threads, bytes(geometry.round_keys, geometry.slots)},
      call, batch, geometry);
}

}  // namespace stagecraft::cuda_kernels
