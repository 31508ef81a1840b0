#pragma once

#include <cstdint>

#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/async.cuh"
#include "stagecraft/kernels/cuda/fp8_cache.cuh"

namespace stagecraft::cuda_kernels {

/// Keys or values of one head of one sequence.
struct cached_run {
  const void* pool;
  const int* pages;
  int kv_head;
  int first;              ///< A multiple of the key tile.
  int count;              ///< How many the cache holds, which may be none.
  bool adds_row = false;  ///< The reader writes the row after those itself.
};

/// For each slot of a ring, a barrier that its one writer passes and one that its readers pass.
class ring_barriers {
 public:
  static constexpr int most_slots = 4;  // With six, decode at 16 x 4096 on an H100 takes 93.5 us, not 90.9.
  using storage = std::uint64_t[2 * most_slots];

  /// Every thread calls this, and then passes a barrier of the whole block.
  __device__ ring_barriers(storage& words, int writer_arrivals, int reading_warps) : barriers_(words) {
    if (thread_index() >= most_slots) return;
    full(thread_index()).init(writer_arrivals);
    empty(thread_index()).init(reading_warps * warp_size);
    publish_to_async();
  }

  [[nodiscard]] __device__ phase_barrier full(int slot) const { return barriers_[slot]; }
  [[nodiscard]] __device__ phase_barrier empty(int slot) const { return barriers_[most_slots + slot]; }

  __device__ void wait_until_full(const ring_cursor& at) const { full(at.slot).wait(at.phase); }
  __device__ void wait_until_empty(const ring_cursor& at) const { empty(at.slot).wait(at.phase ^ 1); }

  /// Each reading thread calls this when it has done with the slot.
  __device__ void release(int slot) const { empty(slot).arrive(); }

 private:
  barrier_array barriers_;
};

/// Slots in shared memory, which one warp fills from the paged cache and others read, all in the same order.
template <class T, int HeadSize>
class kv_ring {
 public:
  /// Every thread calls this, and then passes a barrier of the whole block.
  __device__ kv_ring(T* memory, ring_barriers::storage& barriers, int reading_warps, int slots, int slot_keys)
      : memory_(memory),
        barriers_(barriers, warp_size + 1, reading_warps),
        slots_(slots),
        slot_elements_(slot_keys * HeadSize) {}

  /// Fills the next slot, with zeros from the end of the run up to `rows`: a page's unused rows may hold NaN,
  /// and even a weight of zero would spread it.
  template <bool ForWgmma>
  __device__ void push(const kv_cache_view& cache, const cached_run& run, int rows,
                       [[maybe_unused]] bool read_once, bool inputs_ready = true) {
    const int whole = is_fp8<T> ? round_up(run.count, 8) : run.count / 8 * 8;
    [[maybe_unused]] const piece own = piece_of(cache, run, whole);
    if (!inputs_ready) wait_for_inputs();
    barriers_.wait_until_empty(next_);
    T* const slot = data(next_);
    const phase_barrier full = barriers_.full(next_.slot);
#if __CUDA_ARCH__ >= 900
    T* const target = slot + (own.first * HeadSize);
    if (own.keys > 0 && read_once)
      copy_bulk(target, own.source, own.keys * row_bytes, full, read_once_policy());
    if (own.keys > 0 && !read_once) copy_bulk(target, own.source, own.keys * row_bytes, full);
    if (lane_index() == 0) full.arrive_expecting(whole * row_bytes);
#else
    for (int first = 0; first < whole; first += piece_keys(cache)) {
      const T* source =
          static_cast<const T*>(run.pool) + cache.offset(run.pages, run.first + first, run.kv_head);
      constexpr int together = 16 / sizeof(T);
      for (int i = lane_index() * together; i < min(piece_keys(cache), whole - first) * HeadSize;
           i += warp_size * together)
        copy_async(slot + (first * HeadSize) + i, source + i);
    }
    if (lane_index() == 0) full.arrive();
#endif
    if (!is_fp8<T> && whole < rows) {
      request_tail(slot, cache, run, rows);
      if constexpr (ForWgmma) {
        finish_copies();
        publish_to_async();
      }
    }
    full.arrive_after_copies();
    next_.advance(slots_);
  }

  /// As `push<true>`, from a cache in FP8. The bytes land in the slot's second half, and are widened from the
  /// front. The rest becomes zeros.
  __device__ void push_widened(const kv_cache_view& cache, const cached_run& run) {
    constexpr int vectors = gpu_layout::key_tile(HeadSize) * HeadSize / 8;
    barriers_.wait_until_empty(next_);
    auto* const slot = reinterpret_cast<uint4*>(data(next_));
    uint4* const landing = slot + (vectors / 2);
    // Each lane finds one piece of 16 keys.
    const std::int64_t own = lane_index() * 16 < run.count
                                 ? cache.offset(run.pages, run.first + (lane_index() * 16), run.kv_head)
                                 : 0;
    const int pieces = ceil_div(run.count, 16);
#pragma unroll 1
    for (int piece = 0; piece < pieces; ++piece) {
      const auto* source = reinterpret_cast<const uint4*>(static_cast<const cached_fp8*>(run.pool) +
                                                          __shfl_sync(all_lanes, own, piece));
#pragma unroll
      for (int i = 0; i < HeadSize; i += warp_size)
        copy_async(landing + (piece * HeadSize) + i + lane_index(), source + i + lane_index());
    }
    finish_copies();
    __syncwarp();
    constexpr int together = 4;
#pragma unroll 1
    for (int i = lane_index(); i < pieces * 2 * HeadSize; i += together * warp_size) {
      uint2 bytes[together];
#pragma unroll
      for (int j = 0; j < together; ++j)
        bytes[j] = reinterpret_cast<const uint2*>(landing)[i + (j * warp_size)];
      __syncwarp();
#pragma unroll
      for (int j = 0; j < together; ++j) slot[i + (j * warp_size)] = widen_fp8<T>(bytes[j]);
    }
    for (int i = (pieces * 2 * HeadSize) + lane_index(); i < vectors; i += warp_size) slot[i] = {0, 0, 0, 0};
    publish_to_async();
    const phase_barrier full = barriers_.full(next_.slot);
    if (lane_index() == 0) full.arrive();
    full.arrive();
    next_.advance(slots_);
  }

  /// Brings a run of up to 512 into L2.
  __device__ static void prefetch([[maybe_unused]] const kv_cache_view& cache,
                                  [[maybe_unused]] const cached_run& run) {
#if __CUDA_ARCH__ >= 900
    const piece own = piece_of(cache, run, round_up(run.count, 8));
    if (own.keys > 0) prefetch_bulk(own.source, own.keys * row_bytes, read_once_policy());
#endif
  }

  /// A reader's next slot. It may not be full yet.
  __device__ ring_cursor take() {
    const ring_cursor taken = next_;
    next_.advance(slots_);
    return taken;
  }
  __device__ void wait(const ring_cursor& at) const { barriers_.wait_until_full(at); }
  [[nodiscard]] __device__ T* data(const ring_cursor& at) const {
    return memory_ + (at.slot * slot_elements_);
  }
  __device__ void release(const ring_cursor& at) const { barriers_.release(at.slot); }

 private:
  static constexpr int row_bytes = HeadSize * sizeof(T);

  /// The part of a run, within one page, that this lane asks for.
  struct piece {
    const T* source;
    int first;
    int keys;
  };

  __device__ static int piece_keys(const kv_cache_view& cache) {
    return min(cache.page_tokens & -cache.page_tokens, 64);
  }

  __device__ static piece piece_of(const kv_cache_view& cache, const cached_run& run, int count) {
    const int first = lane_index() * piece_keys(cache);
    if (first >= count) return {nullptr, 0, 0};
    return {static_cast<const T*>(run.pool) + cache.offset(run.pages, run.first + first, run.kv_head), first,
            min(piece_keys(cache), count - first)};
  }

  /// In the layout, every eighth vector belongs to one row.
  __device__ static void request_tail(T* slot, const kv_cache_view& cache, const cached_run& run, int rows) {
    const int whole = run.count / 8 * 8;
    const bool has_row = lane_index() % 8 < run.count - whole;
    const T* source = static_cast<const T*>(run.pool);
    if (has_row) source += cache.offset(run.pages, run.first + whole, run.kv_head);
#pragma unroll 2
    for (int i = lane_index(); i < (rows - whole) / 8 * HeadSize; i += warp_size) {
      const bool copies = has_row && i < HeadSize;
      if (run.adds_row && i < HeadSize && lane_index() % 8 == run.count - whole) continue;
      copy_async(slot + (whole * HeadSize) + (i * 8), source + (copies ? i * 8 : 0), copies);
    }
  }

  T* memory_;
  ring_barriers barriers_;
  int slots_;
  int slot_elements_;
  ring_cursor next_;
};

}  // namespace stagecraft::cuda_kernels
