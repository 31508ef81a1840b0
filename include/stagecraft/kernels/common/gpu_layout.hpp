#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/core/weight.hpp"
#include "stagecraft/dispatch/target.hpp"

/// How the GPU lays out weights and cuts sums. These constants decide the bits of every result, so all
/// kernels take them from here, and planning reads them without nvcc.
namespace stagecraft::gpu_layout {

inline constexpr int tile_rows = 16;
inline constexpr int chunk_columns = 64;
inline constexpr int chunk_bytes = tile_rows * chunk_columns * 2;

/// A row's products are summed in this many runs of whole chunks, each from zero and in order; then the
/// runs are added in order. With few tokens each run has a warp.
inline constexpr int slices = 8;
inline constexpr int few_tokens = 8;

STAGECRAFT_HOST_DEVICE constexpr int chunks_of(int columns) { return ceil_div(columns, chunk_columns); }
STAGECRAFT_HOST_DEVICE constexpr int slice_chunks_of(int columns) {
  return ceil_div(chunks_of(columns), slices);
}

/// Where an element lies. A matrix is [tile of 16 rows][16 columns][lane][8 values], the order in which both
/// mma.sync and wgmma take their first operand from registers.
STAGECRAFT_HOST_DEVICE inline std::int64_t packed_index(const weight_view& weight, int row, int column) {
  if (weight.layout == weight_layout::vector) return row;
  if (weight.layout == weight_layout::paired_matrix) {
    const int half = row >= weight.rows / 2 ? 1 : 0;
    const int pair = row - (half * (weight.rows / 2));
    row = (pair / 8 * tile_rows) + (half * 8) + (pair % 8);
  }
  const std::int64_t block =
      (static_cast<std::int64_t>(row / tile_rows) * chunks_of(weight.columns) * 4) + (column / 16);
  const int lane = (row % 8 * 4) + (column % 8 / 2);
  const int value = (column % 16 / 8 * 4) + (row % 16 / 8 * 2) + (column % 2);
  return (block * 256) + (lane * 8) + value;
}

/// Attention rescales after each tile of keys, and starts afresh at each segment; segments are merged in
/// order. Both are counted from position 0.
inline constexpr int key_tile = 64;
inline constexpr int key_segment = 256;

/// Each segment of each head leaves its sum of values, its largest score and its sum of weights.
inline std::size_t partial_floats(const head_shape& shape, const batch_limits& limits) {
  const std::size_t segments =
      (static_cast<std::size_t>(limits.pages) * limits.page_tokens / key_segment) + limits.sequences;
  return segments * shape.heads * (shape.head_size + 2);
}

/// Shared memory of the one-token attention kernel: a segment of keys and of values, and 16 queries.
constexpr int decode_attention_bytes(int head_size) { return ((2 * key_segment) + 16) * (head_size + 8) * 2; }

/// The type that a checkpoint runs in. fp32 becomes bf16, which has its range.
constexpr element_type type_for(element_type stored) {
  return stored == element_type::f32 ? element_type::bf16 : stored;
}

inline constexpr int hopper_shared_bytes = 227 * 1024;

/// The GPU as planning sees it, given the shared memory that one block may have.
inline target describe(element_type type, int shared_bytes) {
  int largest_head = 0;
  while (decode_attention_bytes(largest_head + 16) + 1024 <= shared_bytes) largest_head += 16;
  // A fused norm holds every token's row, its weight and its bias, beside the smallest ring of weights.
  constexpr int fixed_bytes = 60 * 1024;
  return {.type = type,
          .tile_rows = tile_rows,
          .tile_columns = chunk_columns,
          .fuse = true,
          .few_tokens = few_tokens,
          .widest_fused_norm = (shared_bytes - fixed_bytes) / ((few_tokens + 2) * 2),
          .largest_fused_head = largest_head};
}

}  // namespace stagecraft::gpu_layout
