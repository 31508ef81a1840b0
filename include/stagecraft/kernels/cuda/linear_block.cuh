#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/cluster.cuh"
#include "stagecraft/kernels/cuda/linear_tiling.hpp"
#include "stagecraft/kernels/cuda/tensor_map.cuh"
#include "stagecraft/kernels/cuda/tile_output.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace stagecraft::cuda_kernels {

/// What the warps of a `hopper_linear` block share: its tiles, and a ring of chunks that two warps keep full.
/// With `Runs`, the tiles of tokens are the tiling's `runs`.
template <int Tokens, bool Runs>
class linear_block {
 public:
  static constexpr bool may_split = !Runs && tile_choice::is_narrow(Tokens);
  static constexpr bool may_pair = !Runs && !tile_choice::is_narrow(Tokens);

  using barrier_words = std::uint64_t[(2 * linear_tiling::most_stages) + 6];

  struct place {
    int first_tile;  ///< Of the matrix.
    gpu_layout::token_run tokens;
  };

  /// The whole cluster calls it.
  __device__ linear_block(const linear_tiling& tiling, barrier_words& words)
      : tiling(tiling), barriers_(words) {
    if (thread_index() < tiling.stages) {
      filled(thread_index()).init(1);
      emptied(thread_index()).init(warps() * (pairs() ? 2 : 1));
    }
    if (thread_index() == warp_size) {
      received().init(1);
      added().init(warps() * tiling.split);
      for (int group = 0; group < 2; ++group) {
        staging_ready(group).init(1);
        staged(group).init(warp_group::warps);
      }
    }
    publish_to_async();
    tiling.cluster > 1 ? cluster::sync() : __syncthreads();
  }

  [[nodiscard]] __device__ bool pairs() const { return may_pair && tiling.pairs; }
  [[nodiscard]] __device__ int split() const { return may_split ? tiling.split : 1; }
  [[nodiscard]] __device__ int warps() const {
    return tiling.groups * warp_group::warps;
  }  ///< That multiply.
  [[nodiscard]] __device__ int rank() const { return static_cast<int>(blockIdx.x) & (tiling.cluster - 1); }
  [[nodiscard]] __device__ int first_slice() const { return split() > 1 ? rank() : 0; }

  /// Calls `work(place)` for each of the block's tiles.
  __device__ void each_tile(auto work) const {
    const auto row_tiles = static_cast<unsigned>(tiling.row_tiles);
    // The shuffles tell the compiler that all lanes agree.
    const auto agreed = [](int value) { return __shfl_sync(all_lanes, value, 0); };
    if constexpr (Runs) wait_for_inputs();
    const int token_tiles = Runs ? agreed(*tiling.runs.count) : tiling.token_tiles;
#pragma unroll 1
    for (unsigned index = blockIdx.x >> tiling.cluster_shift;
         index < (Runs ? row_tiles * token_tiles : tiling.tiles);
         index += gridDim.x >> tiling.cluster_shift) {
      const unsigned first = tiling.band >= token_tiles ? 0 : index / (tiling.band * row_tiles) * tiling.band;
      const unsigned width = min(tiling.band, token_tiles - first);
      const unsigned within = index - (first * row_tiles);
      const auto row = static_cast<int>(within / width);
      const auto column = static_cast<int>(first + (within % width));
      gpu_layout::token_run tokens{0, column * Tokens, tiling.tokens};
      if constexpr (Runs) {
        tokens = tiling.runs.runs[column];
        tokens = {agreed(tokens.matrix), agreed(tokens.first), agreed(tokens.end)};
      }
      work(place{(pairs() ? (2 * row) + rank() : row) * warps(), tokens});
    }
  }

  /// Calls `work(first, end, more)` for the chunks of each slice that the block sums for a tile.
  __device__ void each_slice(auto work) const {
    const int stride = split() * tiling.slice_chunks;
    int first = first_slice() * tiling.slice_chunks;
#pragma unroll 1
    do {
      work(first, min(first + tiling.slice_chunks, tiling.chunks), first + stride < tiling.chunks);
    } while ((first += stride) < tiling.chunks);
  }

  /// Without `Runs`, this warp needs no input and runs ahead of the kernel before. It also starts each slot's
  /// count.
  template <bool Coded>
  __device__ void fetch_weights(const CUtensorMap& code_map, const CUtensorMap& record_map) const {
    const std::uint64_t policy = read_once_policy();
    const auto request = [&](const place& at, int chunk, int slot) {
      const int tile = (at.tokens.matrix * tiling.runs.tiles_each) + at.first_tile;
      const auto copy = [&](std::byte* target, const CUtensorMap& map, int offset) {
        if (tiling.token_tiles > 1) {
          copy_box(target, map, tile, offset / 8, filled(slot));
        } else {
          copy_box(target, map, tile, offset / 8, filled(slot), policy);
        }
      };
      filled(slot).arrive_expecting(tiling.fetched_bytes);
      copy(codes(slot), code_map, chunk * tiling.code_bytes);
      if constexpr (Coded) copy(records(slot), record_map, chunk * tiling.together * tiling.form.record_step);
    };
    ring_cursor cursor = fetch([] {}, request);
    let_next_kernel_start();  // With the last weights under way, the memory bus is the next kernel's.
    if (!pairs()) return;
    // The block must outlive the other's arrivals.
#pragma unroll 1
    for (int i = 0; i < tiling.stages; ++i, cursor.advance(tiling.stages))
      emptied(cursor.slot).wait(cursor.phase ^ 1);
  }

  __device__ void fetch_inputs(const CUtensorMap& map) const {
    prefetch_map(map);
    fetch([] { wait_for_inputs(); },
          [&](const place& at, int chunk, int slot) {
            const int column = chunk * gpu_layout::chunk_columns;
            if (!pairs()) return copy_box(inputs(slot), map, at.tokens.first, column, filled(slot));
            const int first = rank() * (Tokens / 2);
            copy_box_to_pair(inputs(slot) + (first * 128), map, at.tokens.first + first, column,
                             filled(slot));
          });
  }

  /// Each warp that multiplies calls it when it has finished with a slot.
  __device__ void release(int slot, bool really = true) const {
    cluster::arrive(first_emptied_ + (8 * slot), really && lane_index() < (pairs() ? 2 : 1));
  }

  /// Where a group's part of a tile belongs.
  [[nodiscard]] __device__ tile_site site_of(const place& at, int group) const {
    const int first = at.tokens.first + (first_slice() * tiling.owned_tokens);
    const int end = min(min(first + tiling.owned_tokens, at.tokens.first + Tokens), at.tokens.end);
    return {staging(group), at.first_tile + (group * warp_group::warps), first, end - first};
  }

  [[nodiscard]] __device__ std::byte* inputs(int slot) const { return ring_ + (slot * tiling.stage_bytes); }
  [[nodiscard]] __device__ std::byte* codes(int slot) const { return inputs(slot) + (Tokens * 128); }
  [[nodiscard]] __device__ std::byte* records(int slot) const {
    return codes(slot) + (warps() * tiling.code_bytes);
  }
  [[nodiscard]] __device__ std::byte* staging(int group) const {
    return inputs(tiling.stages) + (group * tiling.staging_bytes);
  }
  [[nodiscard]] __device__ std::byte* inbox() const { return staging(tiling.groups); }

  [[nodiscard]] __device__ phase_barrier filled(int slot) const { return barriers_[6 + slot]; }
  [[nodiscard]] __device__ phase_barrier received() const { return barriers_[0]; }  ///< The inbox is full.
  [[nodiscard]] __device__ phase_barrier added() const { return barriers_[1]; }  ///< All inboxes are empty.
  [[nodiscard]] __device__ phase_barrier staging_ready(int group) const { return barriers_[2 + group]; }
  [[nodiscard]] __device__ phase_barrier staged(int group) const { return barriers_[4 + group]; }

  const linear_tiling& tiling;

 private:
  [[nodiscard]] __device__ phase_barrier emptied(int slot) const {
    return barriers_[6 + linear_tiling::most_stages + slot];
  }

  /// One lane calls `request(place, chunk, slot)` as each slot comes free.
  __device__ ring_cursor fetch(auto before_tile, auto request) const {
    ring_cursor cursor;
    each_tile([&](const place& at) {
      before_tile();
      each_slice([&](int chunk, int end, bool /*more*/) {
#pragma unroll 1
        do {
          emptied(cursor.slot).wait(cursor.phase ^ 1);
          if (is_elected()) request(at, chunk, cursor.slot);
          cursor.advance(tiling.stages);
        } while (++chunk < end);
      });
    });
    return cursor;
  }

  barrier_array barriers_;
  std::uint32_t first_emptied_ =
      cluster::address_in(pairs() ? lane_index() % 2 : rank(), emptied(0).address());
  /// As in `barrier_array`, the shuffle keeps the address in a register.
  std::byte* ring_ = static_cast<std::byte*>(
      __cvta_shared_to_generic(__shfl_sync(all_lanes, shared_address(dynamic_shared()), 0)));
};

}  // namespace stagecraft::cuda_kernels

#endif
