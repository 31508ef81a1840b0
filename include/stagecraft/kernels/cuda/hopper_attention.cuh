#pragma once

#include <algorithm>
#include <cstdint>

#include "stagecraft/kernels/common/attention_calls.hpp"
#include "stagecraft/kernels/cuda/kv_ring.cuh"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/query_tile.cuh"
#include "stagecraft/kernels/cuda/wgmma.cuh"

/// Prefill attention on wgmma, after FlashAttention-3 (Shah and others, 2024). A block stays on its processor
/// and claims tiles of queries, the longest of each sequence first. One warp fetches keys and one values;
/// groups of four warps take 64 queries each, and take turns on the tensor cores, so that one's softmax runs
/// under another's products. The key tiles of all of a block's claims form one stream, so it never drains.
namespace stagecraft::cuda_kernels {

template <int HeadSize, class Variant, class Cached = void>
struct hopper_block {
  static constexpr int group_threads = 4 * warp_size;
  static constexpr int group_queries = 64;
  /// A third group hides a small head's softmax (head size 64: 379 TFLOP/s, and 326 with two), but leaves no
  /// registers for a variant's hook, or to widen FP8.
  static constexpr int most_groups = HeadSize <= 64 && !changes_scores<Variant> && !is_fp8<Cached> ? 3 : 2;
  static constexpr int most_threads = (most_groups + 1) * group_threads;
  static constexpr int producer_registers = most_groups == 3 ? 32 : 40;
  static constexpr int consumer_registers = most_groups == 3 ? 160 : 232;
  static constexpr int key_tile = gpu_layout::key_tile(HeadSize);
  static constexpr int slots = HeadSize <= 96 ? 3 : 2;  ///< For keys, and as many for values.
  static constexpr int ring_bytes = slots * key_tile * HeadSize * 2;
  static constexpr int query_bytes = group_queries * HeadSize * 2;
  static constexpr int earlier_bytes =
      group_queries * HeadSize * 4;  ///< The merged sums of earlier segments.
};

/// The tiles that a block has claimed, on their way from its producer to its consumers.
struct claimed_tiles {
  static constexpr int slots = 3;
  query_tile* tiles;
  ring_barriers barriers;

  /// The spare barrier of the ring.
  [[nodiscard]] __device__ phase_barrier wanted() const { return barriers.full(slots); }
};

struct hopper_geometry {
  float scale = 0;
  int groups = 0;
  int claims = 0;  ///< Places times KV heads.
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// One warp claims tiles for the block, and ends with an empty one. It claims each only when `wanted` says
/// that the last is nearly fetched, which balances the blocks.
template <class T, int HeadSize, class Variant>
__device__ void claim_tiles(const attention_call<Variant>& call, const batch_view& batch,
                            const hopper_geometry& geometry, const claimed_tiles& claimed) {
  using block = hopper_block<HeadSize, Variant>;
  const int size = geometry.groups * block::group_queries;
  // Each claim that is in range is followed by one increment, so the counter wraps to zero with the last.
  const auto claim_another = [&] {
    return static_cast<int>(gridDim.x + atomicInc(call.counters, geometry.claims - 1));
  };
  ring_cursor next;
#pragma unroll 1
  for (int round = 0;; ++round, next.advance(claimed_tiles::slots)) {
    if (round > 0) claimed.wanted().wait((round - 1) % 2);
    claimed.barriers.wait_until_empty(next);
    query_tile& tile = claimed.tiles[next.slot];
    if (lane_index() == 0) {
      tile.count = 0;
      for (int claim = round == 0 ? static_cast<int>(blockIdx.x) : claim_another(); claim < geometry.claims;
           claim = claim_another()) {
        tile = query_tile::at(batch, call.shape, call.variant, block::key_tile, claim, size);
        if (tile.count > 0) break;
      }
      claimed.barriers.full(next.slot).arrive();
    }
    __syncwarp();
    if (tile.count <= 0) return;
    for (int token = tile.token_of(0) + lane_index(); token <= tile.token_of(size); token += warp_size) {
      prefetch_bulk(
          call.input.template row<T>(tile.first_token + token) + (tile.kv_head * tile.group * HeadSize),
          tile.group * HeadSize * 2, read_once_policy());
    }
    __syncwarp();
  }
}

/// One warp fetches the keys of the claimed tiles, and another their values.
template <class Cached, class T, int HeadSize>
__device__ void fetch_tiles(const kv_cache_view& cache, bool keys, const batch_view& batch,
                            kv_ring<T, HeadSize> ring, const claimed_tiles& claimed) {
  constexpr int size = gpu_layout::key_tile(HeadSize);
  for (ring_cursor claim;; claim.advance(claimed_tiles::slots)) {
    claimed.barriers.wait_until_full(claim);
    const query_tile& tile = claimed.tiles[claim.slot];
    if (tile.count <= 0) return;
    const int* pages = batch.pages_of(tile.sequence);
#pragma unroll 1
    for (int key = tile.first_key; key < tile.end_key; key += size) {
      const bool nearly_done = key == max(tile.first_key, (tile.end_key - 1) / size * size - size);
      if (keys && nearly_done && lane_index() == 0) claimed.wanted().arrive();
      const cached_run run{keys ? cache.keys : cache.values, pages, tile.kv_head, key,
                           min(size, tile.length - key)};
      if constexpr (is_fp8<Cached>) {
        ring.push_widened(cache, run);
      } else {
        ring.template push<true>(cache, run, size, false);
      }
    }
    claimed.barriers.release(claim.slot);
  }
}

/// One warp's part in a group of four.
template <class T, int HeadSize, class Variant>
class tile_consumer {
  using block = hopper_block<HeadSize, Variant>;
  static constexpr int key_tile = block::key_tile;
  static constexpr int block_bytes = 128;          // Between 8 x 8 blocks along a head.
  static constexpr int row_bytes = HeadSize * 16;  // Between groups of eight rows.

 public:
  // These are variables of the caller's: nvcc leaves one object that holds them all in local memory.
  using scores_type = score_tile<T, key_tile, Variant>;
  using operands_type = uint4[key_tile / 16];
  using sums_type = float[HeadSize / 8][4];

  __device__ tile_consumer(const attention_call<Variant>& call, const hopper_geometry& geometry,
                           kv_ring<T, HeadSize> keys, kv_ring<T, HeadSize> values,
                           const claimed_tiles& claimed, int warp, scores_type& scores,
                           operands_type& operands, sums_type& sums)
      : call_(call),
        geometry_(geometry),
        keys_(keys),
        values_(values),
        claimed_(claimed),
        warp_(warp),
        scores_(scores),
        operands_(operands),
        sums_(sums) {}

  __device__ void run() {
    if (group() > 0 && group() + 1 == geometry_.groups) arrive_at(1, turn_threads());
    request_queries();
    while (turn<false>()) {
      if (key_ < plain_begin_) continue;
      while (key_ < plain_end_) turn<true>();
    }
  }

 private:
  [[nodiscard]] __device__ int group() const { return warp_ / 4; }
  [[nodiscard]] __device__ int turn_threads() const {
    return min(geometry_.groups, 2) * block::group_threads;
  }

  /// A turn starts the scores of one key tile and the sums of the tile before, and weighs the scores. The
  /// first and last turns multiply stale memory in place of the missing one, and drop the result. A `Plain`
  /// turn is neither the first nor the last of its queries and needs no mask, so it has few branches. False
  /// when all is done.
  template <bool Plain>
  __device__ __forceinline__ bool turn() {
    const bool starts = !Plain && key_ >= end_key_;
    if (starts) start_tile();
    const bool live = Plain || key_ < end_key_;
    const bool sums = Plain || summing_ >= 0;
    const ring_cursor keys = keys_.take();
    if (live) keys_.wait(keys);
    multiply(keys, sums);

    wgmma::wait<1>(scores_.values);
    if (live) keys_.release(keys);
    const int summed = summing_;
    if constexpr (!Plain) {
      summing_ = claim_.slot;
      if (live && key_ + key_tile >= end_key_) {
        claim_.advance(claimed_tiles::slots);
        request_queries();
      }
    }
    scores_.apply(call_.variant, geometry_.scale, queries_, key_);
    if constexpr (!Plain) scores_.mask(call_.variant, queries_, key_);
    const float unit = scores_.unit(geometry_.scale);
    const float largest[2] = {scores_.largest(0, unit), scores_.largest(1, unit)};
    fresh_ = starts || key_ == segment_end_;
    const bool moves = __any_sync(all_lanes, static_cast<int>(fresh_ || weights_.outgrown(0, largest[0]) ||
                                                              weights_.outgrown(1, largest[1]))) != 0;
    const row_weights closed = weights_;
    float scales[2] = {1, 1};
    if (moves) {
      if (fresh_) {
        weights_ = {};
        segment_end_ = call_.invariant ? gpu_layout::segment_start(gpu_layout::segment_of(key_) + 1) : -1;
      }
      scales[0] = weights_.raise(0, row_max(largest[0]));
      scales[1] = weights_.raise(1, row_max(largest[1]));
    }

    wgmma::wait<0>(sums_);
    if (sums) values_.release(value_slot_);
    if (moves) {
      if (!fresh_) {
        each_sum([&](float& sum, int half) { sum *= scales[half]; });
      } else if (sums) {
        close_segment(closed, starts, summed);
      }
    }
    if (!live) return false;

    scores_.exponentiate(weights_.reference, unit);
#pragma unroll
    for (int run = 0; run < key_tile / 32; ++run) {
      weights_.total[0] += scores_.weight(0, run);
      weights_.total[1] += scores_.weight(1, run);
    }
#pragma unroll
    for (int step = 0; step < key_tile / 16; ++step) operands_[step] = scores_.operand(step);
    value_slot_ = values_.take();
    key_ += key_tile;
    return true;
  }

  __device__ void start_tile() {
    const query_tile& tile = claimed_.tiles[claim_.slot];
    key_ = end_key_ = 0;
    if (tile.count <= 0) return;
    key_ = tile.first_key;
    end_key_ = tile.end_key;
    plain_begin_ = first_key_of(call_.variant, end_key_ - 1);
    plain_end_ = min(tile.first_position + tile.token_of(0) + 1, end_key_ - 1) - key_tile + 1;
    queries_ = tile.of_lane(warp_ * 16);
    finish_copies();
    publish_to_async();
  }

  /// Starts both products, in this group's turn on the tensor cores.
  __device__ __forceinline__ void multiply(const ring_cursor& keys, bool has_values) {
    const std::uint64_t query_rows = wgmma::describe(query_memory(group() * 4), block_bytes, row_bytes);
    const std::uint64_t key_rows = wgmma::describe(keys_.data(keys), block_bytes, row_bytes);
    const std::uint64_t value_rows = wgmma::describe(values_.data(value_slot_), row_bytes, block_bytes);
    sync_some(1 + group(), turn_threads());
    wgmma::begin(scores_.values);
#pragma unroll
    for (int step = 0; step < HeadSize / 16; ++step)
      wgmma::multiply_shared<T, key_tile>(scores_.values, query_rows + (step * 16), key_rows + (step * 16),
                                          step > 0);
    wgmma::commit();
    if (has_values) values_.wait(value_slot_);
    wgmma::begin(sums_);
#pragma unroll
    for (int step = 0; step < key_tile / 16; ++step) {
      wgmma::multiply_add<T, HeadSize, true>(sums_, operands_[step], value_rows + (step * row_bytes / 8),
                                             block_bytes / 16, step > 0 || !fresh_);
    }
    wgmma::commit();
    if (geometry_.groups > 1) arrive_at(group() + 1 == geometry_.groups ? 1 : group() + 2, turn_threads());
  }

  __device__ static T* query_memory(int warp) {
    return reinterpret_cast<T*>(dynamic_shared() + (2 * block::ring_bytes)) + (warp * 16 * HeadSize);
  }

  /// A product reads a warp's 16 rows only for that warp, so it may replace them once its own has finished.
  __device__ void request_queries() const {
    claimed_.barriers.wait_until_full(claim_);
    const query_tile& tile = claimed_.tiles[claim_.slot];
    if (tile.count <= 0) return;
    tile.request<HeadSize>(query_memory(warp_), call_.input, warp_ * 16);
    tile.request<HeadSize>(query_memory(warp_) + (8 * HeadSize), call_.input, (warp_ * 16) + 8);
  }

  __device__ void each_sum(auto change) {
#pragma unroll
    for (auto& group : sums_) {
#pragma unroll
      for (int i = 0; i < 4; ++i) change(group[i], i / 2);
    }
  }

  /// Merges the sums into those of the earlier segments, and keeps them or, at the end of a tile, stores
  /// them.
  __device__ __forceinline__ void close_segment(const row_weights& weights, bool ends_tile, int slot) {
    float4* const earlier =
        reinterpret_cast<float4*>(query_memory(geometry_.groups * 4)) + (warp_ * 4 * HeadSize) + lane_index();
    const bool merges = has_earlier_;
    has_earlier_ = !ends_tile;
    const query_tile& tile = claimed_.tiles[slot];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float reference = __shfl_sync(all_lanes, earlier_weights_, 2 * half, 4);
      float total = __shfl_sync(all_lanes, earlier_weights_, (2 * half) + 1, 4);
      if (!merges) reference = minus_infinity;
      const merge_scales scales(reference, weights.reference[half]);
      total = scales(merges ? total : 0, row_sum(weights.total[half]));
      if (lane_index() % 4 / 2 == half) earlier_weights_ = lane_index() % 2 == 0 ? reference : total;
      const int row = (warp_ * 16) + (lane_index() / 4) + (half * 8);
      // Each case has its own loop, free of branches.
      const auto each_part = [&](auto use) {
        if (merges) {
#pragma unroll
          for (int part = 0; part < HeadSize / 16; ++part) {
            const float4 before = earlier[((2 * part) + half) * warp_size];
            const float4 sums = own_columns(sums_ + (2 * part), half);
            use(part, float4{scales(before.x, sums.x), scales(before.y, sums.y), scales(before.z, sums.z),
                             scales(before.w, sums.w)});
          }
        } else {
#pragma unroll
          for (int part = 0; part < HeadSize / 16; ++part) use(part, own_columns(sums_ + (2 * part), half));
        }
      };
      if (!ends_tile) {
        each_part([&](int part, const float4& sums) { earlier[((2 * part) + half) * warp_size] = sums; });
      } else if (row < tile.count) {
        const float scale = final_scale(call_.variant, tile.head_of(row), reference, total);
        T* const output = tile.address<T, HeadSize>(call_.output, row) + (lane_index() % 4 * 4);
        each_part([&](int part, const float4& sums) { store_scaled(output + (part * 16), sums, scale); });
      }
    }
    if (ends_tile) claimed_.barriers.release(slot);
  }

  const attention_call<Variant>& call_;
  const hopper_geometry& geometry_;
  kv_ring<T, HeadSize> keys_;
  kv_ring<T, HeadSize> values_;
  claimed_tiles claimed_;
  int warp_;
  scores_type& scores_;
  operands_type& operands_;
  sums_type& sums_;

  // The key tile being scored.
  ring_cursor claim_;
  lane_queries queries_{};
  int key_ = 0;
  int end_key_ = 0;
  int plain_begin_ = 0;
  int plain_end_ = 0;
  int segment_end_ = 0;
  row_weights weights_;

  // The key tile being summed.
  int summing_ = -1;   ///< The slot of its claim.
  bool fresh_ = true;  ///< It starts a segment.
  ring_cursor value_slot_;
  float earlier_weights_ = 0;  ///< A row's four lanes keep one each of both halves' references and totals.
  bool has_earlier_ = false;
};

#endif

/// Empty, and so without static shared memory, unless it is compiled for sm_90a.
template <class T, int HeadSize, class Cached, class Variant>
__global__ __launch_bounds__(
    (hopper_block<HeadSize, Variant, Cached>::most_threads),
    1) void hopper_attention_kernel([[maybe_unused]] const __grid_constant__ attention_call<Variant> call,
                                    [[maybe_unused]] const __grid_constant__ batch_view batch,
                                    [[maybe_unused]] const __grid_constant__ hopper_geometry geometry) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using block = hopper_block<HeadSize, Variant, Cached>;
  __shared__ ring_barriers::storage barriers[3];
  __shared__ query_tile tiles[claimed_tiles::slots];
  let_next_kernel_start();
  const int consumers = geometry.groups * 4;
  const auto ring = [&](int index) {
    return kv_ring<T, HeadSize>(reinterpret_cast<T*>(dynamic_shared() + (index * block::ring_bytes)),
                                barriers[index], consumers, block::slots, block::key_tile);
  };
  const kv_ring<T, HeadSize> keys = ring(0);
  const kv_ring<T, HeadSize> values = ring(1);
  const claimed_tiles claimed{tiles, {barriers[2], 1, consumers + 2}};
  __syncthreads();
  const int warp = warp_index();
  wait_for_inputs();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(block::producer_registers));
    if (warp < 2) fetch_tiles<Cached>(call.cache, warp == 0, batch, warp == 0 ? keys : values, claimed);
    if (warp == 2) claim_tiles<T, HeadSize>(call, batch, geometry, claimed);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(block::consumer_registers));
    using consumer = tile_consumer<T, HeadSize, Variant>;
    typename consumer::scores_type scores{};
    typename consumer::operands_type operands{};
    typename consumer::sums_type sums{};
    consumer(call, geometry, keys, values, claimed, warp - 4, scores, operands, sums).run();
  }
#endif
}

/// False, with nothing launched, if the kernel was not built for this GPU.
template <class T, int HeadSize, class Cached, class Variant>
bool launch_hopper_attention(const attention_call<Variant>& call, const batch_view& batch, launcher& queue) {
  using block = hopper_block<HeadSize, Variant, Cached>;
  const auto kernel = &hopper_attention_kernel<T, HeadSize, Cached, Variant>;
  const int static_bytes = static_cast<int>(queue.attributes_of(kernel).sharedSizeBytes);
  if (static_bytes == 0) return false;
  const int group = call.shape.group();
  const int group_bytes = block::query_bytes + (call.invariant ? block::earlier_bytes : 0);
  // Smaller tiles when larger ones would leave processors idle.
  const int queries = batch.tokens * call.shape.heads;
  const int groups = std::min({block::most_groups,
                               (queue.shared_bytes() - static_bytes - (2 * block::ring_bytes)) / group_bytes,
                               ceil_div(batch.longest_chunk * group, block::group_queries),
                               ceil_div(queries, queue.processors() * block::group_queries)});
  const hopper_geometry geometry{
      call.score_scale(), groups,
      first_place(batch.tokens, batch.sequences, group, groups * block::group_queries) * call.shape.kv_heads};
  queue.launch(kernel,
               {dim3(std::min(geometry.claims, queue.processors())), (groups + 1) * block::group_threads,
                (2 * block::ring_bytes) + (groups * group_bytes)},
               call, batch, geometry);
  return true;
}

}  // namespace stagecraft::cuda_kernels
