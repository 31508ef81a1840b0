#pragma once

#include <algorithm>
#include <cstdint>

#include "stagecraft/kernels/cuda/heads.cuh"
#include "stagecraft/kernels/cuda/kv_ring.cuh"
#include "stagecraft/kernels/cuda/query_tile.cuh"
#include "stagecraft/kernels/cuda/segment_records.cuh"
#include "stagecraft/kernels/cuda/segment_sums.cuh"

/// Attention for 16 queries at a time, on mma.sync: decode on every GPU, and prefill on those without wgmma.
/// One warp claims work, and one fetches rounds of up to two key tiles. Eight more split a round by keys for
/// the scores, and then by columns for the values, so that each sum still runs over the keys in order. In
/// decode, several blocks may share a sequence's segments, and the last to finish merges them.
namespace stagecraft::cuda_kernels {

struct split_geometry {
  float scale = 0;
  int round_keys = 0;
  int slots = 0;
  bool appends = false;   ///< The call is a `decode_attention_call`.
  int prefetch_keys = 0;  ///< How many to bring into L2 while the kernel before still runs.
  int tiles = 0;          ///< Of queries: for one sequence in decode, and else for all.
  int splits = 0;         ///< Parts that share a sequence's segments.
  int parts = 0;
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
    // A short second segment costs one block less than a merge would.
    const int all_keys = tile.end_key - tile.first_key;
    if (all_keys <= gpu_layout::shortest_segment * 3 / 2) splits = 1;
    const int keys = ceil_div(all_keys, splits);
    const auto start_of = [&](int index) {
      const bool one_each = all_end - all_begin <= splits;
      return min(one_each || index == 0 ? all_begin + index
                                        : gpu_layout::segment_of(tile.first_key + (index * keys) - 1) + 1,
                 all_end);
    };
    begin = start_of(min(split, splits));
    end = start_of(min(split + 1, splits));
  }
  [[nodiscard]] __device__ bool is_all() const { return end - begin == all_end - all_begin; }
};

/// What a block does at a time: one tile of queries, over its share of the segments.
template <int HeadSize>
struct split_part {
  query_tile tile;  ///< Empty if there is no more.
  segment_share share;
  segment_records<HeadSize> records;
  const int* pages;
  std::int64_t new_run;  ///< Where the cache keeps the eight rows round the new one.

  [[nodiscard]] __device__ int begin_key() const {
    return max(gpu_layout::segment_start(share.begin), tile.first_key);
  }
  [[nodiscard]] __device__ int end_key() const {
    return min(gpu_layout::segment_start(share.end), tile.end_key);
  }
};

/// The parts that a block has claimed. They are the same for all threads, and here take no registers.
template <int HeadSize>
struct claimed_parts {
  static constexpr int slots = 3;
  split_part<HeadSize>* parts;
  float2 (*turns)[HeadSize / 2];  ///< For each slot, of the new token.
  ring_barriers barriers;

  /// The fetching warp ends a phase when it has nearly finished a part.
  [[nodiscard]] __device__ phase_barrier wanted() const { return barriers.full(slots); }

  /// Calls `work(part, turns)` for each, as a reading warp.
  __device__ void each(auto work) const {
#pragma unroll 1
    for (unsigned count = 0;; ++count) {
      asm volatile(
          ""
          : "+r"(count));  // Or the compiler keeps all that it derives from this, in registers that it lacks.
      const ring_cursor claim{static_cast<int>(count % slots), static_cast<int>(count / slots % 2)};
      barriers.wait_until_full(claim);
      if (parts[claim.slot].tile.count <= 0) return;
      work(parts[claim.slot], turns[claim.slot]);
      barriers.release(claim.slot);
    }
  }
};

/// Rounds end at multiples of their size, so none crosses the end of a segment.
__device__ inline int round_end(const split_geometry& geometry, int key, int end_key) {
  return min((key | (geometry.round_keys - 1)) + 1, end_key);
}

/// One warp claims the block's parts, each just in time for its keys to follow the last one's without a gap.
template <class T, int HeadSize, class Variant>
__device__ void claim_parts(const decode_attention_call<Variant>& call, const batch_view& batch,
                            const split_geometry& geometry, const claimed_parts<HeadSize>& claimed) {
  constexpr int key_tile = gpu_layout::key_tile(HeadSize);
  const head_shape& shape = call.shape;
  // Each claim that is in range is followed by one increment, so the counter wraps to zero with the last.
  const auto claim_another = [&] {
    if (geometry.parts == gridDim.x) return gridDim.x;
    wait_for_inputs();
    return gridDim.x +
           __shfl_sync(all_lanes, lane_index() == 0 ? atomicInc(call.counters, geometry.parts - 1) : 0, 0);
  };
  ring_cursor next;
  int phase = 0;
  const auto announce = [&](const split_part<HeadSize>& part) {
    claimed.barriers.wait_until_empty(next);
    const rotation& rotary = call.transform.rotary;
#pragma unroll 1
    for (int pair = lane_index(); pair < (part.tile.count > 0 ? rotary.pairs : 0); pair += warp_size) {
      claimed.turns[next.slot][pair] =
          turn_of(rotary, pair, part.tile.first_position,
                  rotary.longest_short > 0 ? batch.planned_length(part.tile.sequence) : 0);
    }
    if (lane_index() == 0) claimed.parts[next.slot] = part;
    claimed.barriers.full(next.slot).arrive();
    next.advance(claimed_parts<HeadSize>::slots);
  };
#pragma unroll 1
  for (unsigned claim = blockIdx.x; claim < geometry.parts; claim = claim_another()) {
    const auto index = static_cast<int>(claim % geometry.tiles);
    const auto rest = static_cast<int>(claim / geometry.tiles);
    split_part<HeadSize> part{};
    part.tile = batch.longest_chunk > 1
                    ? query_tile::at(batch, shape, call.variant, key_tile, index, split_block::queries)
                    : query_tile::make(batch, shape, call.variant, key_tile, rest % batch.sequences,
                                       index % shape.kv_heads, index / shape.kv_heads, split_block::queries);
    if (part.tile.count <= 0) continue;
    part.pages = batch.pages_of(part.tile.sequence);
    part.share = segment_share(part.tile, rest / batch.sequences, geometry.splits);
    if (part.share.begin == part.share.end) continue;
    if (geometry.appends)
      part.new_run = call.cache.offset(part.pages, part.tile.first_position / 8 * 8, part.tile.kv_head);
    if (!part.share.is_all())
      part.records =
          segment_records<HeadSize>::of(call.partials, shape.heads, batch.positions, part.tile.first_token);
    announce(part);
    if (geometry.parts == gridDim.x) break;
    // Under load, a trip to the L2 cache would cost the other warps as long as a round.
    const int page = (part.begin_key() / call.cache.page_tokens) + (lane_index() * 8);
    if (page * call.cache.page_tokens < part.end_key()) prefetch_near(part.pages + page);
    wait_for_inputs();
    if (geometry.appends) {
      const T* const input = call.input.template row<T>(part.tile.first_token);
      for (int i = lane_index() * 16; i < part.tile.count * HeadSize; i += warp_size * 16)
        prefetch_near(input + (part.tile.head_of(0) * HeadSize) + i);
      if (const int i = lane_index() % 16 * 16; i < HeadSize)
        prefetch_near(input +
                      ((shape.heads + (lane_index() / 16 * shape.kv_heads) + part.tile.kv_head) * HeadSize) +
                      i);
    }
    claimed.wanted().wait(phase);
    phase ^= 1;
  }
  announce({});
}

/// Another fetches a part's keys and values. Those past the last are masked, and left as they are.
template <class T, int HeadSize, class Variant>
__device__ void fetch_part(const decode_attention_call<Variant>& call, const split_geometry& geometry,
                           const split_part<HeadSize>& part, kv_ring<T, HeadSize>& ring,
                           phase_barrier wanted) {
  const int begin_key = part.begin_key();
  const int end_key = part.end_key();
  const int cached = part.tile.length - (geometry.appends ? 1 : 0);
  if (!geometry.appends && geometry.prefetch_keys > 0) {
    for (const void* pool : {call.cache.keys, call.cache.values})
      ring.prefetch(call.cache, {pool, part.pages, part.tile.kv_head, begin_key,
                                 min(end_key - begin_key, geometry.prefetch_keys)});
  }
  bool has_asked = false;
#pragma unroll 1
  for (int key = begin_key, item = 0; key < end_key; item ^= 1) {
    if (!has_asked && end_key - key <= 3 * geometry.round_keys) {
      has_asked = true;
      wanted.arrive();
    }
    const int rows = round_up(round_end(geometry, key, end_key) - key, 16);
    ring.template push<false>(call.cache,
                              {item == 0 ? call.cache.keys : call.cache.values, part.pages, part.tile.kv_head,
                               key, min(rows, cached - key), geometry.appends},
                              rows, geometry.tiles == call.shape.kv_heads,
                              geometry.appends || key != begin_key || item == 1);
    if (item == 1) key = round_end(geometry, key, end_key);
  }
}

/// The last block to finish a part of a tile merges all their segments.
template <class T, int HeadSize, class Variant>
__device__ void merge_parts(const decode_attention_call<Variant>& call, const split_part<HeadSize>& part,
                            int warp) {
  using block = split_block;
  __shared__ bool merges;
  const auto& [tile, share, records, pages, new_run] = part;
  block::sync();
  if (thread_index() == 0)
    merges = is_last_arrival(call.counters[1 + (tile.sequence * call.shape.heads) + tile.head_of(0)],
                             share.end - share.begin, share.all_end - share.all_begin);
  block::sync();
  if (!merges) return;
  constexpr int spans = ceil_div(HeadSize, 2 * warp_size);
#pragma unroll 1
  for (int i = warp; i < tile.count * spans; i += block::warps) {
    const int head = tile.head_of(0) + (i / spans);
    const int column = ((i % spans * warp_size) + lane_index()) * 2;
    const auto [sums, reference, weight] =
        records.merge(share.all_begin, share.all_end, head, min(column, HeadSize - 2));
    const float scale = final_scale(call.variant, head, reference, weight);
    T* const output = call.output.template row<T>(tile.first_token) + (head * HeadSize);
    if (column < HeadSize)
      *reinterpret_cast<std::uint32_t*>(output + column) = pack<T>(sums.x * scale, sums.y * scale);
  }
}

/// The eight computing warps widen a slot of `count` rows and release it. They leave out row `skipped`.
template <int Together, class T, int HeadSize>
__device__ void widen_slot(const kv_ring<cached_fp8, HeadSize>& ring, const ring_cursor& slot, int count,
                           int skipped, T* wide) {
  const auto* const bytes = reinterpret_cast<const uint2*>(ring.data(slot));
#pragma unroll Together
  for (int i = thread_index(); i < round_up(count, 16) * (HeadSize / 8); i += split_block::workers) {
    const uint4 vector = widen_fp8<T>(bytes[i]);
    if ((i / HeadSize * 8) + (i % 8) != skipped) reinterpret_cast<uint4*>(wide)[i] = vector;
  }
  ring.release(slot);
  split_block::sync();
}

/// Their work on one part.
template <class T, int HeadSize, class Cached, class Variant>
__device__ void attend_part(const decode_attention_call<Variant>& call, const split_geometry& geometry,
                            const split_part<HeadSize>& part, const float2* turns,
                            kv_ring<Cached, HeadSize>& ring, int warp) {
  using block = split_block;
  using sums_type = segment_sums<T, HeadSize, Variant>;
  using gpu_layout::segment_start;
  constexpr int key_tile = gpu_layout::key_tile(HeadSize);
  __shared__ typename sums_type::exchange exchange;
  __shared__ uint4 added[2][HeadSize / 8];  // The new key and value, in the order of a row of the cache.
  const query_tile& tile = part.tile;
  const segment_share& share = part.share;
  const head_shape& shape = call.shape;
  const int lane = lane_index();
  T* const query_rows = reinterpret_cast<T*>(dynamic_shared());
  uint4* const operands = reinterpret_cast<uint4*>(query_rows + (block::queries * HeadSize));
  const int begin_key = part.begin_key();
  int end_key = part.end_key();

  // In a fused decode, the last two warps make the new key and value.
  using transform_type = warp_transform<T, ceil_div(HeadSize, 64)>;
  const bool adds_row = geometry.appends && end_key == tile.end_key && warp >= block::warps - 2;
  const bool is_value = warp == block::warps - 1;
  const auto add_row = [&](T* run, int row) {
    if (lane < HeadSize / 8)
      *reinterpret_cast<uint4*>(run + gpu_layout::key_index(row, lane * 8, HeadSize)) = added[is_value][lane];
  };
  const lane_queries queries = tile.of_lane(0);
  if (geometry.appends && (warp < tile.count || adds_row)) {
    const transform_type transform(call.transform, HeadSize, turns);
    const T* const input = call.input.template row<T>(tile.first_token);
    const int first_head = tile.head_of(0);
    wait_for_inputs();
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
      Cached* const run = static_cast<Cached*>(is_value ? call.cache.values : call.cache.keys) + part.new_run;
      if constexpr (!is_fp8<Cached>) {
        if (tile.first_query == 0) add_row(run, tile.first_position % 8);
      } else if (lane < HeadSize / 8) {
        const uint2 bytes = narrow_to_fp8<T>(added[is_value][lane]);
        added[is_value][lane] = widen_fp8<T>(bytes);
        if (tile.first_query == 0)
          *reinterpret_cast<uint2*>(
              run + gpu_layout::key_index(tile.first_position % 8, lane * 8, HeadSize)) = bytes;
      }
    }
  } else if (!geometry.appends && warp < 2) {
    wait_for_inputs();
    tile.request<HeadSize>(query_rows + (warp * 8 * HeadSize), call.input, warp * 8);
    finish_copies();
  }

  wait_for_inputs();

  sums_type total;
  sums_type segment;
  int index = share.begin;
#pragma unroll 1
  for (int key = begin_key; key < end_key;) {
    const int next_key = round_end(geometry, key, end_key);
    const ring_cursor keys = ring.take();
    const ring_cursor values = ring.take();
    if constexpr (!is_fp8<Cached>) {
      if (adds_row && next_key == end_key) {
        const ring_cursor own = is_value ? values : keys;
        ring.wait(own);
        add_row(ring.data(own), end_key - 1 - key);
      }
    }
    const auto rows_of = [&](const ring_cursor& slot, [[maybe_unused]] bool are_values) -> const T* {
      if constexpr (is_fp8<Cached>) {
        T* const wide = reinterpret_cast<T*>(operands) + (block::queries * geometry.round_keys);
        const int new_row = geometry.appends && next_key == tile.end_key ? next_key - 1 - key : -1;
        if (new_row >= 0 && adds_row && is_value == are_values) add_row(wide, new_row);
        widen_slot<changes_scores<Variant> ? 2 : 4>(ring, slot, next_key - key, new_row, wide);
        return wide;
      } else {
        return ring.data(slot);
      }
    };
    const auto release = [&]([[maybe_unused]] const ring_cursor& slot) {
      if constexpr (!is_fp8<Cached>) ring.release(slot);
    };
    ring.wait(keys);
    block::sync();
    const float4 scales =
        segment.weigh(call.variant, geometry.scale, queries, query_rows, rows_of(keys, false), key,
                      next_key - key, warp, exchange, operands, [&] { release(keys); });
    ring.wait(values);
    const T* const value_rows = rows_of(values, true);
    segment.add(0, next_key - key, {scales.x, scales.y}, value_rows, warp, exchange, operands);
    if (next_key - key > key_tile)
      segment.add(1, next_key - key - key_tile, {scales.z, scales.w}, value_rows, warp, exchange, operands);
    release(values);
    key = next_key;
    // A score hook leaves no register to hold the end through a round, so it is found again.
    if constexpr (changes_scores<Variant>) end_key = part.end_key();
    if (key < end_key && key < segment_start(index + 1)) continue;

    segment.close();
    if (!share.is_all()) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if ((lane / 4) + (half * 8) >= tile.count) continue;
        float* const record = part.records.at(index, queries.head[half]);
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
  merge_parts<T>(call, part, warp);
}

/// A block starts with the part of its own index, and then claims others until none is left.
template <class T, int HeadSize, class Cached, class Variant>
__global__ __launch_bounds__(split_block::threads, HeadSize <= 128 ? 2 : 1) void split_attention_kernel(
    const __grid_constant__ decode_attention_call<Variant> call, const __grid_constant__ batch_view batch,
    const __grid_constant__ split_geometry geometry) {
  using block = split_block;
  __shared__ ring_barriers::storage barriers[2];
  __shared__ split_part<HeadSize> parts[claimed_parts<HeadSize>::slots];
  __shared__ float2 turns[claimed_parts<HeadSize>::slots][HeadSize / 2];
  let_next_kernel_start();
  T* const query_rows = reinterpret_cast<T*>(dynamic_shared());
  // A cache in FP8 has one wide slot before its ring.
  T* const slots = query_rows + (block::queries * (HeadSize + geometry.round_keys)) +
                   (is_fp8<Cached> ? geometry.round_keys * HeadSize : 0);
  kv_ring<Cached, HeadSize> ring(reinterpret_cast<Cached*>(slots), barriers[0], block::warps, geometry.slots,
                                 geometry.round_keys);
  const claimed_parts<HeadSize> claimed{parts, turns, {barriers[1], warp_size, block::warps + 1}};
  if (geometry.appends) {
    for (int i = thread_index(); i < block::queries * HeadSize / 8; i += block::threads)
      reinterpret_cast<uint4*>(query_rows)[i] = {0, 0, 0, 0};
  }
  __syncthreads();
  const int warp = warp_index();
  if (warp > block::warps) return claim_parts<T>(call, batch, geometry, claimed);
  if (warp == block::warps) {
    claimed.each([&](const auto& part, const float2* /*turns*/) {
      fetch_part(call, geometry, part, ring, claimed.wanted());
    });
    return finish_copies();
  }
  claimed.each([&](const auto& part, const float2* own_turns) {
    attend_part<T>(call, geometry, part, own_turns, ring, warp);
  });
}

template <class T, int HeadSize, class Cached, class Variant>
void launch_split_attention(const decode_attention_call<Variant>& call, bool appends, const batch_view& batch,
                            launcher& queue) {
  using block = split_block;
  constexpr int key_tile = gpu_layout::key_tile(HeadSize);
  constexpr int longest_share = 4096;  // Keys; longer would leave a ragged batch waiting for one block.
  const bool decodes = batch.longest_chunk == 1;
  const int tiles = call.shape.kv_heads * (decodes ? ceil_div(call.shape.group(), block::queries)
                                                   : first_place(batch.tokens, batch.sequences,
                                                                 call.shape.group(), block::queries));
  const int context = std::max(batch.longest_context, 1);
  // On an H100 at 16 x 4096, head size 32 takes 27 us with two blocks a processor, and 32 with one.
  const int wanted_blocks = queue.processors() * (HeadSize <= 32 ? 2 : 1);
  int splits = 1;
  if (decodes) {
    splits = std::clamp(std::max(wanted_blocks / (tiles * batch.sequences), context / longest_share), 1,
                        std::min(gpu_layout::segment_of(context - 1) + 1, 1024));
  }

  // Blocks that have a processor to themselves take its memory. More than that run in twos.
  constexpr int static_bytes = (HeadSize <= 128 ? 6 : 8) * 1024;
  const std::int64_t parts = std::int64_t{tiles} * (decodes ? batch.sequences : 1) * splits;
  require(parts < (1 << 30), "attention: {} tiles of queries are more than the limit of 2^30", parts);
  const bool alone = parts <= queue.processors();
  const bool streams = !alone || context > splits * 2 * key_tile;
  const int room = ((alone ? queue.shared_bytes() : (queue.shared_bytes() - 1024) / 2)) - static_bytes;
  const auto bytes = [](int round_keys, int slots) {
    return (2 * block::queries * (HeadSize + round_keys)) +
           ((is_fp8<Cached> ? 2 + slots : 2 * slots) * round_keys * HeadSize);
  };
  // A prefetch takes 16 x 1024 from 26.2 us to 23.9, but only adds traffic when blocks queue.
  split_geometry geometry{call.score_scale(), 2 * key_tile, 2,      appends,
                          alone ? 512 : 0,    tiles,        splits, static_cast<int>(parts)};
  if (bytes(geometry.round_keys, 2) > room || (streams && bytes(geometry.round_keys, 4) > room))
    geometry.round_keys = key_tile;
  while ((!alone || context > splits * geometry.round_keys) && geometry.slots < ring_barriers::most_slots &&
         bytes(geometry.round_keys, geometry.slots + 1) <= room)
    ++geometry.slots;
  queue.launch(split_attention_kernel<T, HeadSize, Cached, Variant>,
               {dim3(std::min(geometry.parts, 2 * queue.processors())), block::threads,
                bytes(geometry.round_keys, geometry.slots)},
               call, batch, geometry);
}

}  // namespace stagecraft::cuda_kernels
