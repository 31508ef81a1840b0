#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/formats.hpp"
#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/core/weight.hpp"
#include "stagecraft/dispatch/target.hpp"
#include "stagecraft/kernels/common/packed_chunk.hpp"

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

/// A coded tile is its chunks' codes, and then their records; the copy engine is 8% slower for codes that do
/// not start a line. A quantised chunk's record is planes of a 16-bit number for each row: the scales and,
/// where there is a second, the zeros of an integer format or else what the scales lost in rounding.
struct chunk_form {
  static constexpr int plane_bytes = 2 * tile_rows;
  static constexpr int line_bytes = 128;

  int code_bytes = chunk_bytes;
  int record_bytes = 0;
  int record_step =
      0;              ///< From one chunk's record to the next. Chunks share one if whole rows share a scale.
  int half_step = 0;  ///< To the planes of the last 32 columns, if they have their own.
  bool has_second = false;
  int first_record;  ///< Within a tile.
  int tile_bytes;

  explicit chunk_form(const weight_view& weight) {
    const weight_coding& coding = weight.coding;
    if (coding.format != nullptr) code_bytes = chunk_bytes / 16 * coding.format->bits;
    if (coding.format != nullptr && coding.format->is_lossless()) {
      record_bytes = record_step = packed_chunk::record_bytes;
    } else if (coding.format != nullptr) {
      has_second = coding.format->is_integer ? coding.has_zeros : coding.scale_type != element_type::bf16;
      const int planes = has_second ? 2 * plane_bytes : plane_bytes;
      half_step = coding.group % chunk_columns != 0 ? planes : 0;
      record_bytes = planes + half_step;
      record_step = coding.group > 0 ? record_bytes : 0;
    }
    const int chunks = chunks_of(weight.columns);
    first_record = chunks * code_bytes;
    tile_bytes = first_record + round_up(bytes_of_records(chunks), line_bytes);
  }

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int bytes_of_records(int chunks) const {
    return record_bytes + ((chunks - 1) * record_step);
  }

  [[nodiscard]] std::size_t bytes_of(int rows) const {
    return static_cast<std::size_t>(ceil_div(rows, tile_rows)) * tile_bytes;
  }
};

/// FP8 tensor cores take this many columns at a time.
inline constexpr int fp8_columns = 2 * chunk_columns;

/// Whether Hopper multiplies the weight by FP8 inputs, in a batch of any size.
inline bool takes_fp8_inputs(const weight_coding& coding, int columns) {
  return coding.coarse_inputs && coding.format->name == fp8_format::name && coding.group % fp8_columns == 0 &&
         columns % 16 == 0;
}

inline std::size_t chunk_count(const weight_view& weight) {
  return static_cast<std::size_t>(ceil_div(weight.rows, tile_rows)) * chunks_of(weight.columns);
}

/// A packed matrix has its spare plane after all its tiles.
inline std::size_t coded_bytes(const weight_view& weight) {
  return chunk_form(weight).bytes_of(weight.rows) +
         (weight.coding.format->is_lossless() ? chunk_count(weight) * packed_chunk::spare_bytes : 0);
}

/// Where an element of a query or key lies among a run of them: [8 rows][8 columns] blocks, row-major, as
/// ldmatrix and wgmma read them. So a run of whole blocks goes from the cache to shared memory in one copy.
STAGECRAFT_HOST_DEVICE constexpr int key_index(int row, int column, int head_size) {
  return (row / 8 * 8 * head_size) + (column / 8 * 64) + (row % 8 * 8) + (column % 8);
}

/// Values lie likewise, but each 16 columns are shuffled so that a lane's four results are neighbours.
STAGECRAFT_HOST_DEVICE constexpr unsigned value_column(unsigned column) {
  return (column / 16 * 16) + (column % 4 / 2 * 8) + (column % 16 / 4 * 2) + (column % 2);
}

/// Attention may rescale its sums before each tile of keys.
STAGECRAFT_HOST_DEVICE constexpr int key_tile(int head_size) { return head_size <= 128 ? 128 : 64; }

/// It starts them afresh at each segment, and merges the segments in order, so that decode can give them to
/// different blocks. A segment is an eighth of the keys before it, as a power of two from 256 to 2048.
inline constexpr int shortest_segment = 256;

STAGECRAFT_HOST_DEVICE constexpr int segment_of(int key) {
  const int doublings = (key >= 4096 ? 1 : 0) + (key >= 8192 ? 1 : 0) + (key >= 16384 ? 1 : 0);
  return (key >> (8 + doublings)) + (8 * doublings);
}

STAGECRAFT_HOST_DEVICE constexpr int segment_start(int segment) {
  const int doublings = (segment >= 16 ? 1 : 0) + (segment >= 24 ? 1 : 0) + (segment >= 32 ? 1 : 0);
  return (segment - (8 * doublings)) << (8 + doublings);
}

/// A segment leaves a record for each head: its sums, then its reference score and its total weight.
STAGECRAFT_HOST_DEVICE constexpr int record_floats(int head_size) { return head_size + 4; }

/// The size of an attention call's `partials`, for sequences whose lengths add up to at most
/// `limits.table_entries()` pages.
inline std::size_t attention_partials(const head_shape& shape, const batch_limits& limits) {
  const std::size_t segments =
      (static_cast<std::size_t>(limits.table_entries()) * limits.page_tokens / shortest_segment) +
      limits.sequences;
  return segments * shape.heads * record_floats(shape.head_size);
}

/// The size of its `counters`.
inline std::size_t attention_counters(const head_shape& shape, const batch_limits& limits) {
  return 1 + (static_cast<std::size_t>(limits.sequences) * shape.heads);
}

/// Neighbouring rows of a linear's input that meet the same one of the matrices stacked in its weight.
struct alignas(16) token_run {
  int matrix;
  int first;
  int end;
};

/// Runs are cut at a tile's tokens, which are at least this many.
inline constexpr int shortest_run = 32;

constexpr int most_runs(int rows, int matrices, int longest) {
  return rows <= matrices ? rows : matrices + ((rows - matrices) / longest);
}

/// The size of an experts call's `sorting`, where `picks` is its rows times the experts of each.
inline std::size_t sorting_bytes(int picks, int experts) {
  return (sizeof(token_run) * (1 + most_runs(picks, experts, shortest_run))) + (sizeof(int) * picks);
}

/// The type that a checkpoint runs in. fp32 becomes bf16, which has its range.
constexpr element_type type_for(element_type stored) {
  return stored == element_type::f32 ? element_type::bf16 : stored;
}

inline constexpr int hopper_shared_bytes = 227 * 1024;

/// The GPU as planning sees it, given the shared memory that one block may have.
inline target describe(element_type type, int shared_bytes) {
  // A fused norm holds every token's row, its weight and its bias, beside the smallest ring of weights.
  constexpr int fixed_bytes = 60 * 1024;
  return {.type = type,
          .tile_rows = tile_rows,
          .tile_columns = chunk_columns,
          .fuse = true,
          .few_tokens = few_tokens,
          .widest_fused_norm = (shared_bytes - fixed_bytes) / ((few_tokens + 2) * 2),
          .on_gpu = true,
          .coded_bytes = &coded_bytes,
          .most_packed_tokens = shared_bytes >= hopper_shared_bytes ? 64 : 0,
          .has_fp8_cache = true};
}

}  // namespace stagecraft::gpu_layout
