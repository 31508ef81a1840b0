#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "stagecraft/kernels/cuda/linear_output.cuh"
#include "stagecraft/kernels/cuda/norm.cuh"
#include "stagecraft/kernels/cuda/weight_stream.cuh"

/// A linear for up to eight tokens, which reads each weight once. A block takes a tile of 16 rows at a time,
/// each of its warps one slice of the columns; the tokens are the eight columns of the tensor-core product.
namespace stagecraft::cuda_kernels {

inline int knob(const char* name, int fallback) { const char* v = std::getenv(name); return v ? std::atoi(v) : fallback; }

struct few_tuning {
  int ring_slots = knob("K_SLOTS", 2);
  int whole_slots = knob("K_WHOLE", 2);
  int prefetch_pieces = knob("K_PREFETCH", 0);
  int blocks_per_processor = knob("K_BLOCKS", 1);
  int spread = knob("K_SPREAD", 0);
  int window_bytes = 4096;
};

/// How a launch divides its work and its shared memory.
struct few_geometry {
  int tokens = 0;
  int tiles = 0;
  int slots = 0;
  int prefetch_pieces = 0;
  int window_chunks = 0;  ///< The part of its slice of the input that a warp holds at once.
  int window_stride = 0;  ///< Elements between tokens, padded so that they start in different banks.
  int window_offset = 0;  ///< Bytes from the start of shared memory, where the rings are.
  int norm_offset = 0;
  int partial_offset = 0;
};

template <class T, class Tail>
__global__ __launch_bounds__(slice_threads) void linear_few_kernel(const __grid_constant__ linear_call<Tail> call,
                                                                   const __grid_constant__ few_geometry geometry) {
  using namespace gpu_layout;
  __shared__ std::uint64_t barriers[slices][weight_stream::most_slots];
  std::byte* const shared = dynamic_shared();
  const int warp = warp_index();
  const int lane = lane_index();
  const int first_tile = static_cast<int>(blockIdx.x);
  const int tile_step = static_cast<int>(gridDim.x);
  const int tokens = geometry.tokens;

  // Work that needs no input.
  const column_slice slice(call.weight.columns, warp);
  const int chunks = chunks_of(slice.count);
  const std::int64_t tile_bytes = static_cast<std::int64_t>(chunks_of(call.weight.columns)) * chunk_bytes;
  weight_stream stream({static_cast<const std::byte*>(call.weight.data) + (first_tile * tile_bytes) + (slice.first / chunk_columns * chunk_bytes),
                        chunks * chunk_bytes, ceil_div(geometry.tiles - first_tile, tile_step), tile_step * tile_bytes},
                       shared + (warp * geometry.slots * weight_stream::piece_bytes), barriers[warp], geometry.slots);
  T* const norm_weight = reinterpret_cast<T*>(shared + geometry.norm_offset) + slice.first;
  T* const norm_bias = norm_weight + call.weight.columns;
  if (call.norm.enabled) {
    for (int column = lane * 8; column < slice.count; column += warp_size * 8) {
      copy_async(norm_weight + column, static_cast<const T*>(call.norm.weight) + slice.first + column);
      if (call.norm.bias != nullptr) copy_async(norm_bias + column, static_cast<const T*>(call.norm.bias) + slice.first + column);
    }
  }
  stream.prefetch(geometry.prefetch_pieces);

  // The first 16 threads for each token finish a tile's rows.
  const int per_tile = output_column<T, Tail>::per_tile(call);
  const int own_token = thread_index() / tile_rows;
  const int own_row = thread_index() % tile_rows;
  const bool finishes = own_token < tokens && own_row < per_tile;
  const auto column_of = [&](int tile) { return output_column<T, Tail>(call, finishes ? (tile * per_tile) + own_row : call.output.width); };
  output_column<T, Tail> output = column_of(first_tile);

  T* const window = reinterpret_cast<T*>(shared + geometry.window_offset) + (warp * tokens * geometry.window_stride);
  const T* const fragment_row = window + (min(lane % 8, tokens - 1) * geometry.window_stride) + (lane / 8 * 8);
  const auto request_window = [&](int first_chunk) {
    const int first = first_chunk * chunk_columns;
    const int count = min(geometry.window_chunks, chunks - first_chunk) * chunk_columns;
    for (int token = 0; token < tokens; ++token) {
      const T* source = call.input.template row<T>(token) + slice.first + first;
      for (int column = lane * 8; column < count; column += warp_size * 8) {
        const bool valid = first + column < slice.count;
        copy_async(window + (token * geometry.window_stride) + column, source + (valid ? column : 0), valid);
      }
    }
  };

  wait_for_inputs();
  request_window(0);
  float residual = output.exists(call) ? output.residual(call, own_token) : 0;
  finish_copies();
  if (call.norm.enabled) {  // Each lane reads only what it copied.
    block_normalize<T>(call.norm, tokens, call.weight.columns, slice.count, geometry.window_stride, window, norm_weight, norm_bias, window);
  }
  __syncwarp();

  int window_start = 0;
  int buffer = 0;
  for (int tile = first_tile; tile < geometry.tiles; tile += tile_step) {
    float sums[4] = {};
    for (int chunk = 0; chunk < chunks; chunk += weight_stream::piece_chunks) {
      if (chunk < window_start || chunk >= window_start + geometry.window_chunks) {
        request_window(window_start = chunk);
        finish_copies();
        __syncwarp();
      }
      const auto multiply = [&]<int Chunks>(std::integral_constant<int, Chunks>) {
        uint4 inputs[Chunks * 2];
        uint4 weights[Chunks * 4];
#pragma unroll
        for (int i = 0; i < Chunks * 2; ++i) inputs[i] = load_matrices(fragment_row + ((chunk - window_start) * chunk_columns) + (i * 32));
        const uint4* fragments = stream.front();
#pragma unroll
        for (int i = 0; i < Chunks * 4; ++i) weights[i] = fragments[i * warp_size];
#pragma unroll
        for (int i = 0; i < Chunks * 2; ++i) {
          multiply_add<T>(sums, weights[2 * i], inputs[i].x, inputs[i].y);
          multiply_add<T>(sums, weights[(2 * i) + 1], inputs[i].z, inputs[i].w);
        }
      };
      static_assert(weight_stream::piece_chunks == 2);
      if (chunk + 1 < chunks) {
        multiply(std::integral_constant<int, 2>{});
      } else {
        multiply(std::integral_constant<int, 1>{});
      }
      stream.pop();
    }

    // [slice][token][row], in two buffers by turns so that a tile needs one barrier.
    float* const partial = reinterpret_cast<float*>(shared + geometry.partial_offset) + (buffer * slices * tokens * tile_rows);
    buffer ^= 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = (lane % 4 * 2) + (i % 2);
      if (token < tokens) partial[(((warp * tokens) + token) * tile_rows) + (lane / 4) + (i / 2 * 8)] = sums[i];
    }
    __syncthreads();
    if (output.exists(call)) {
      float total = 0;
      float partner = 0;
#pragma unroll
      for (int i = 0; i < slices; ++i) {
        const float* row = partial + (((i * tokens) + own_token) * tile_rows);
        total += row[own_row];
        partner += row[own_row ^ 8];
      }
      output.store(call, own_token, total, partner, residual);
    }
    output = column_of(tile + tile_step);
    if (output.exists(call)) residual = output.residual(call, own_token);
  }
}

template <class T, class Tail>
void launch_linear_few(const linear_call<Tail>& call, int tokens, launcher& queue) {
  using namespace gpu_layout;
  const few_tuning tuning;
  constexpr int piece_chunks = weight_stream::piece_chunks;
  few_geometry geometry{.tokens = tokens, .tiles = ceil_div(call.weight.rows, tile_rows), .prefetch_pieces = tuning.prefetch_pieces};
  const int tiles_per_block = ceil_div(geometry.tiles, queue.processors() * tuning.blocks_per_processor);
  const int slice_chunks = slice_chunks_of(call.weight.columns);

  // A norm needs whole rows. Otherwise a long slice passes through the window in parts.
  const int fitting_chunks = tuning.window_bytes / (tokens * chunk_columns * 2) / piece_chunks * piece_chunks;
  geometry.window_chunks = call.norm.enabled ? slice_chunks : std::min(slice_chunks, fitting_chunks);
  geometry.window_stride = (geometry.window_chunks * chunk_columns) + 8;
  const int window_bytes = slices * tokens * geometry.window_stride * 2;
  const int norm_bytes = call.norm.enabled ? call.weight.columns * (call.norm.bias != nullptr ? 4 : 2) : 0;
  const int other_bytes = window_bytes + norm_bytes + (2 * slices * tokens * tile_rows * 4);

  constexpr int slot_bytes = slices * weight_stream::piece_bytes;
  constexpr int static_bytes = 1024;
  const int pieces = tiles_per_block * ceil_div(slice_chunks, piece_chunks);
  geometry.slots = std::min({pieces <= tuning.whole_slots ? pieces : tuning.ring_slots, pieces, (queue.shared_bytes() - static_bytes - other_bytes) / slot_bytes});
  require(geometry.slots > 0, "linear: a fused norm of width {} does not fit in shared memory", call.weight.columns);
  geometry.window_offset = geometry.slots * slot_bytes;
  geometry.norm_offset = geometry.window_offset + window_bytes;
  geometry.partial_offset = geometry.norm_offset + norm_bytes;
  const int blocks = tuning.spread ? std::min(geometry.tiles, queue.processors() * tuning.blocks_per_processor) : ceil_div(geometry.tiles, tiles_per_block);
  queue.launch(linear_few_kernel<T, Tail>, {dim3(blocks), slice_threads, geometry.window_offset + other_bytes}, call, geometry);
}

}  // namespace stagecraft::cuda_kernels
