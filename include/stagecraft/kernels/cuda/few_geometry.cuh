#pragma once

#include <algorithm>
#include <cstdint>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/norm.cuh"

namespace stagecraft::cuda_kernels {

/// How a warp reads its weights.
struct stream_tuning {
  int ring_bytes;
  int piece_chunks;
  int early_slots;      ///< Those that are requested before the inputs are ready.
  int prefetch_pieces;  ///< And as many more are brought into L2.
  int blocks;           ///< For each processor.
};

/// Chosen on an H100 by whole decode steps; the times are for the Llama 3.2 1B shape unless they say.
struct few_tuning {
  static constexpr int most_slots = 8;
  static constexpr int piece_bytes = 4608;
  static constexpr int plain_piece_chunks = piece_bytes / gpu_layout::chunk_bytes;
  static constexpr int round_tiles = 4;  ///< Qwen3 0.6B: 0.616 ms, and 0.649 with one.
  /// A weight up to this size gets two blocks a processor. SmolLM2 135M: 0.372 ms, and 0.398 with one.
  static constexpr std::int64_t small_bytes = 4 << 20;
  static constexpr int window_bytes = 8192;  ///< Qwen3 0.6B with eight tokens: 0.88 ms, and 0.94 with half.

  /// With a ring of 16 KiB, two large blocks cannot share a processor and leave another idle: 0.89 ms, and
  /// 1.02 with three quarters. The prefetch gains 0.012 ms.
  static constexpr stream_tuning usual(int chunk_bytes) {
    return {16384, piece_bytes / chunk_bytes, most_slots, 2, 1};
  }

  /// Coded weights take time to unpack, which cannot start before the inputs are there, and those queue
  /// behind all that was requested early. For one token, an INT4 layer of the 8B shape takes 57 us, and 66
  /// with `usual` requests.
  static constexpr stream_tuning packed(bool has_norm) {
    return has_norm ? stream_tuning{22000, 4, 3, 1, 1} : stream_tuning{16384, 4, 2, 0, 1};
  }
  static constexpr stream_tuning quantised(int chunk_bytes, bool has_norm) {
    return {9000, usual(chunk_bytes).piece_chunks, 1, has_norm && chunk_bytes < 1024 ? 1 : 0, 2};
  }
};

/// How a launch divides its work and its shared memory.
struct few_geometry {
  int tokens = 0;
  int tiles = 0;
  int slots = 0;
  int slot_bytes = 0;  ///< A piece's codes, and then its records.
  int early_slots = 0;
  int prefetch_pieces = 0;
  int piece_chunks = 0;   ///< An even number.
  int window_chunks = 0;  ///< The part of its slice of the input that a warp holds at once.
  int window_stride = 0;  ///< Elements between tokens, padded so that they start in different banks.
  int window_offset = 0;  ///< Bytes from the start of shared memory, where the rings are.
  int norm_offset = 0;
  int partial_offset = 0;
  int round_tiles = 0;  ///< Tiles that are summed between two barriers, and then finished together.
  int blocks = 0;       ///< For each site.
  int shared_bytes = 0;
};

/// For `sites` products, each of `tiles` tiles of the weight.
inline few_geometry plan_few(const norm_settings& norm, int tiles, const weight_view& weight, int tokens,
                             int sites, int processors, int shared_limit) {
  using namespace gpu_layout;
  using tuning = few_tuning;
  const int columns = weight.columns;
  const chunk_form form(weight);
  const int stored_bytes = form.code_bytes + form.record_step;
  stream_tuning stream = tuning::usual(stored_bytes);
  if (weight.coding.format != nullptr && tokens == 1 && sites == 1 && shared_limit >= hopper_shared_bytes) {
    stream = weight.coding.format->is_lossless() ? tuning::packed(norm.enabled)
                                                 : tuning::quantised(stored_bytes, norm.enabled);
  }
  if (std::int64_t{sites} * tiles * form.tile_bytes <= tuning::small_bytes) stream.blocks = 2;
  const int tiles_per_block = ceil_div(tiles, std::max(1, processors * stream.blocks / sites));
  const int slice_chunks = slice_chunks_of(columns);

  // A norm needs whole rows. Otherwise a long slice passes through the window in parts, and the windows
  // take at most a third of the memory.
  const int window_room =
      std::min(tuning::window_bytes, shared_limit / (3 * slices)) / (tokens * chunk_columns * 2);
  const int piece_chunks = std::min({stream.piece_chunks, slice_chunks + 1, window_room}) / 2 * 2;
  const int fitting_chunks = window_room / piece_chunks * piece_chunks;
  few_geometry geometry{.tokens = tokens, .tiles = tiles};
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

  constexpr int static_bytes = 1024;
  const int slot_bytes = geometry.slot_bytes = round_up(
      (piece_chunks * form.code_bytes) + form.bytes_of_records(piece_chunks), chunk_form::line_bytes);
  geometry.slots = std::min({tuning::most_slots, (stream.ring_bytes + (slot_bytes / 2)) / slot_bytes,
                             tiles_per_block * ceil_div(slice_chunks, piece_chunks),
                             (shared_limit - static_bytes - other_bytes) / (slices * slot_bytes)});
  require(geometry.slots > 0, "linear: a fused norm of width {} does not fit in shared memory", columns);
  geometry.early_slots = std::min(geometry.slots, stream.early_slots);
  geometry.prefetch_pieces = stream.prefetch_pieces;
  geometry.window_offset = geometry.slots * slices * slot_bytes;
  geometry.norm_offset = geometry.window_offset + window_bytes;
  geometry.partial_offset = geometry.norm_offset + norm_bytes;
  geometry.blocks = ceil_div(tiles, tiles_per_block);
  geometry.shared_bytes = geometry.window_offset + other_bytes;
  return geometry;
}

}  // namespace stagecraft::cuda_kernels
