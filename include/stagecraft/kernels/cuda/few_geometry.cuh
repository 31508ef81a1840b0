#pragma once

#include <algorithm>
#include <cstdint>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/norm.cuh"

namespace stagecraft::cuda_kernels {

/// Chosen on an H100 by whole decode steps; the times are for the Llama 3.2 1B shape unless they say.
struct few_tuning {
  /// For each warp. With this much, two large blocks cannot share a processor and leave another idle: 0.89
  /// ms, and 1.02 with three quarters.
  static constexpr int ring_bytes = 16384;
  static constexpr int most_slots = 8;
  static constexpr int most_piece_bytes = 4608;
  static constexpr int plain_piece_chunks = most_piece_bytes / gpu_layout::chunk_bytes;
  /// For one token, packed chunks come in pieces of twice that: 0.793 ms, not 0.835.
  static constexpr int most_packed_piece_bytes = 2 * most_piece_bytes;
  /// And quantised ones get two blocks a processor, each with this ring. In int4: 0.582 ms, not 0.612.
  static constexpr int quantised_ring_bytes = 9000;
  static constexpr int prefetch_pieces = 2;  ///< 0.878 ms, and 0.890 with none.
  static constexpr int round_tiles = 4;      ///< Qwen3 0.6B: 0.616 ms, and 0.649 with one.
  /// A weight up to this size gets two blocks a processor. SmolLM2 135M: 0.372 ms, and 0.398 with one.
  static constexpr std::int64_t small_bytes = 4 << 20;
  static constexpr int window_bytes = 8192;  ///< Qwen3 0.6B with eight tokens: 0.88 ms, and 0.94 with half.
};

/// How a launch divides its work and its shared memory.
struct few_geometry {
  int tokens = 0;
  int tiles = 0;
  int slots = 0;
  int piece_chunks = 0;   ///< An even number, which one copy brings.
  int window_chunks = 0;  ///< The part of its slice of the input that a warp holds at once.
  int window_stride = 0;  ///< Elements between tokens, padded so that they start in different banks.
  int window_offset = 0;  ///< Bytes from the start of shared memory, where the rings are.
  int norm_offset = 0;
  int partial_offset = 0;
  int round_tiles = 0;  ///< Tiles that are summed between two barriers, and then finished together.
  int blocks = 0;       ///< For each site.
  int shared_bytes = 0;
};

/// For `sites` products, each of `tiles` tiles.
inline few_geometry plan_few(const norm_settings& norm, int tiles, int columns, int tokens, int sites,
                             int processors, int shared_limit,
                             int stored_chunk_bytes = gpu_layout::chunk_bytes) {
  using namespace gpu_layout;
  using tuning = few_tuning;
  few_geometry geometry{.tokens = tokens, .tiles = tiles};
  const bool small = std::int64_t{sites} * geometry.tiles * columns * stored_chunk_bytes / chunk_columns <=
                     tuning::small_bytes;
  const bool is_lone = tokens == 1 && sites == 1 && stored_chunk_bytes < chunk_bytes;
  const bool doubles =
      is_lone && stored_chunk_bytes < packed_chunk::value_bytes && shared_limit >= hopper_shared_bytes;
  const int ring_bytes = doubles ? tuning::quantised_ring_bytes : tuning::ring_bytes;
  const int most_piece_bytes = is_lone && stored_chunk_bytes > packed_chunk::value_bytes
                                   ? tuning::most_packed_piece_bytes
                                   : tuning::most_piece_bytes;
  const int tiles_per_block =
      ceil_div(geometry.tiles, std::max(1, processors * (small || doubles ? 2 : 1) / sites));
  const int slice_chunks = slice_chunks_of(columns);

  // A norm needs whole rows. Otherwise a long slice passes through the window in parts, and the windows
  // take at most a third of the memory.
  const int window_room =
      std::min(tuning::window_bytes, shared_limit / (3 * slices)) / (tokens * chunk_columns * 2);
  const int piece_chunks =
      std::min({most_piece_bytes / stored_chunk_bytes, slice_chunks + 1, window_room}) / 2 * 2;
  const int fitting_chunks = window_room / piece_chunks * piece_chunks;
  geometry.piece_chunks = piece_chunks;
  geometry.window_chunks = norm.enabled ? slice_chunks : std::min(slice_chunks, fitting_chunks);
  geometry.window_stride = (geometry.window_chunks * chunk_columns) + 8;
  geometry.round_tiles =
      std::min({tiles_per_block, tuning::round_tiles, slice_threads / (tokens * tile_rows)});
  const int window_bytes = slices * tokens * geometry.window_stride * 2;
  const int norm_bytes = norm.enabled ? columns * (norm.bias != nullptr ? 4 : 2) : 0;
  const int partial_buffers = geometry.round_tiles < tiles_per_block ? 2 : 1;
  const int partial_bytes = partial_buffers * geometry.round_tiles * tokens * tile_rows * slices * 4;
  const int other_bytes = window_bytes + norm_bytes + partial_bytes;

  const int piece_bytes = piece_chunks * stored_chunk_bytes;
  const int slot_bytes = slices * piece_bytes;
  constexpr int static_bytes = 1024;
  geometry.slots = std::min({tuning::most_slots, (ring_bytes + (piece_bytes / 2)) / piece_bytes,
                             tiles_per_block * ceil_div(slice_chunks, piece_chunks),
                             (shared_limit - static_bytes - other_bytes) / slot_bytes});
  require(geometry.slots > 0, "linear: a fused norm of width {} does not fit in shared memory", columns);
  geometry.window_offset = geometry.slots * slot_bytes;
  geometry.norm_offset = geometry.window_offset + window_bytes;
  geometry.partial_offset = geometry.norm_offset + norm_bytes;
  geometry.blocks = ceil_div(tiles, tiles_per_block);
  geometry.shared_bytes = geometry.window_offset + other_bytes;
  return geometry;
}

}  // namespace stagecraft::cuda_kernels
