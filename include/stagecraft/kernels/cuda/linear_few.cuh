#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/few_geometry.cuh"
#include "stagecraft/kernels/cuda/linear_output.cuh"
#include "stagecraft/kernels/cuda/norm.cuh"
#include "stagecraft/kernels/cuda/unpack.cuh"
#include "stagecraft/kernels/cuda/weight_stream.cuh"

/// A linear for up to eight tokens, which reads each weight once. A block takes a tile of 16 rows at a time,
/// each of its warps one slice of the columns; the tokens are the eight columns of the tensor-core product.
namespace stagecraft::cuda_kernels {

/// Where the blocks with one `blockIdx.y` find their matrix and their rows.
struct few_site {
  int first_tile = 0;
  int input_row = 0;
  int output_row = 0;
};

struct whole_weight {
  __device__ few_site operator()(int /*index*/) const { return {}; }
};

/// Adds the products of `Chunks` chunks of weights, and of inputs whose rows ldmatrix finds from `inputs`.
template <int Chunks, class T>
__device__ void multiply_chunks(float (&sums)[4], const T* inputs, const auto& unpack) {
  chunk_operands a[Chunks];
  uint4 b[Chunks * 2];
#pragma unroll
  for (int i = 0; i < Chunks * 2; ++i) {
    b[i] = load_matrices(inputs + (i * 32));
    if (i % 2 == 1) unpack(i / 2, a[i / 2]);
  }
#pragma unroll
  for (int i = 0; i < Chunks * 2; ++i) {
    multiply_add<T>(sums, a[i / 2][i % 2 * 2], b[i].x, b[i].y);
    multiply_add<T>(sums, a[i / 2][(i % 2 * 2) + 1], b[i].z, b[i].w);
  }
}

__device__ inline float add_slices(const float* sums) {
  const float4 a = reinterpret_cast<const float4*>(sums)[0];
  const float4 b = reinterpret_cast<const float4*>(sums)[1];
  return a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
}

/// The blocks for one token that a processor's registers must hold.
template <class Formats, class Sites>
inline constexpr int few_blocks = is_plain<Formats> ? 4 : (std::same_as<Sites, whole_weight> ? 3 : 2);

/// `Tokens` is 1, which gets the shortest code, or else the most that there may be.
template <class T, class Formats, int Tokens, class Tail, class Sites>
__global__
__launch_bounds__(slice_threads, (Tokens > 1 ? 2 : few_blocks<Formats, Sites>)) void linear_few_kernel(
    const __grid_constant__ linear_call<Tail> call, const __grid_constant__ few_geometry geometry,
    const __grid_constant__ chunk_access access, const __grid_constant__ Sites site_of) {
  using namespace gpu_layout;
  __shared__ std::uint64_t barriers[slices][few_tuning::most_slots];
  std::byte* const shared = dynamic_shared();
  const int warp = warp_index();
  const int lane = lane_index();
  const int first_tile = static_cast<int>(blockIdx.x);
  const int tile_step = static_cast<int>(gridDim.x);
  const int tokens = Tokens == 1 ? 1 : geometry.tokens;

  // This may wait, and must do so before the stream lets the next kernel start.
  const few_site site = site_of(static_cast<int>(blockIdx.y));

  // Work that needs no input.
  const column_slice slice(call.weight.columns, warp);
  const int chunks = chunks_of(slice.count);
  const int code_bytes = access.code_bytes_in<Formats>();
  weight_stream<Formats> stream(
      {access.find(call.weight.data, site.first_tile + first_tile, slice.first / chunk_columns), chunks,
       ceil_div(geometry.tiles - first_tile, tile_step), std::int64_t{tile_step} * access.tile_bytes},
      geometry, access, shared + (warp * geometry.slots * geometry.slot_bytes), barriers[warp]);
  const int piece_chunks = stream.piece_chunks();
  T* const norm_weight = reinterpret_cast<T*>(shared + geometry.norm_offset) + slice.first;
  T* const norm_bias = norm_weight + call.weight.columns;
  if (call.norm.enabled) {
#pragma unroll 1
    for (int column = lane * 8; column < slice.count; column += warp_size * 8) {
      copy_async(norm_weight + column, static_cast<const T*>(call.norm.weight) + slice.first + column);
      if (call.norm.bias != nullptr)
        copy_async(norm_bias + column, static_cast<const T*>(call.norm.bias) + slice.first + column);
    }
  }
  stream.prefetch();

  // In each round, thread [tile][token][row] finishes one value.
  const int per_tile = output_column<T, Tail>::per_tile(call);
  const int own_row = thread_index() % tile_rows;
  const int own_token = site.output_row + (thread_index() / tile_rows % tokens);
  const int own_tile = thread_index() / tile_rows / tokens;
  const bool finishes = own_tile < geometry.round_tiles && own_row < per_tile;
  const auto column_of = [&](int round_start) {
    return output_column<T, Tail>(
        call, finishes ? ((round_start + (own_tile * tile_step)) * per_tile) + own_row : call.output.width);
  };
  output_column<T, Tail> output = column_of(first_tile);

  T* const window =
      reinterpret_cast<T*>(shared + geometry.window_offset) + (warp * tokens * geometry.window_stride);
  const T* const fragment_row =
      window + (min(lane % 8, tokens - 1) * geometry.window_stride) + (lane / 8 * 8);
  const T* const input = call.input.template row<T>(site.input_row) + slice.first;
  const auto request_window = [&](int first_chunk) {
    const int first = first_chunk * chunk_columns;
    const int end = min(first_chunk + geometry.window_chunks, chunks) * chunk_columns;
#pragma unroll 1
    for (int column = first + (lane * 8); column < end; column += warp_size * 8) {
#pragma unroll
      for (int token = 0; token < Tokens; ++token) {
        if (token >= tokens) break;
        copy_async(window + (token * geometry.window_stride) + (column - first),
                   input + (token * call.input.width) + column, column < slice.count);
      }
    }
  };
  const block_norm<T, Tokens> normalize(call.norm, call.weight.columns, warp, slice.count, tokens,
                                        geometry.window_stride);

  wait_for_inputs();
  request_window(0);
  float residual = output.exists(call) ? output.residual(call, own_token) : 0;
  stream.fill();
  finish_copies();
  if (call.norm.enabled) normalize(window, norm_weight, norm_bias, window);
  __syncwarp();

  int window_start = 0;
  const auto sum_slice = [&](auto format, float (&sums)[4]) {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk += piece_chunks) {
      if (chunk < window_start || chunk >= window_start + geometry.window_chunks) {
        request_window(window_start = chunk);
        finish_copies();
        __syncwarp();
      }
      const T* inputs = fragment_row + ((chunk - window_start) * chunk_columns);
      stored_chunk weights = stream.front();
      const auto after = [&](int count) {
        return stored_chunk{weights.codes + (count * code_bytes),
                            weights.record + (count * access.record_step)};
      };
      const auto unpack = [&](int index, chunk_operands& to) {
        unpack_chunk<T>(format, after(index), access, to);
      };
#pragma unroll 1
      for (int done = 0; done < piece_chunks; done += 2, weights = after(2), inputs += 2 * chunk_columns) {
        if (chunk + done + 1 >= chunks) {
          if (done == 0 || chunk + done < chunks) multiply_chunks<1>(sums, inputs, unpack);
          break;
        }
        multiply_chunks<2>(sums, inputs, unpack);
      }
      stream.pop();
    }
  };

  // The slices' sums are [tile][token][row][slice], in two buffers by turns so that a round needs one
  // barrier.
  const int round_floats = geometry.round_tiles * tokens * tile_rows * slices;
  int buffer = 0;
  for (int tile = first_tile;; buffer = round_floats - buffer) {
    float* const partial = reinterpret_cast<float*>(shared + geometry.partial_offset) + buffer;
#pragma unroll 1
    for (int done = 0; done < geometry.round_tiles && tile < geometry.tiles; ++done, tile += tile_step) {
      float sums[4] = {};
      with_format<T>(Formats{}, access.format, [&]<class Format>(Format format) {
        if constexpr (Tokens == 1 && std::derived_from<Format, format_defaults>) {
          if (with_usual_records<Format>::describes(access))
            return sum_slice(with_usual_records<Format>{}, sums);
        }
        sum_slice(format, sums);
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = (lane % 4 * 2) + (i % 2);
        if (token < tokens)
          partial[(((((done * tokens) + token) * tile_rows) + (lane / 4) + (i / 2 * 8)) * slices) + warp] =
              sums[i];
      }
    }
    __syncthreads();
    if (output.exists(call)) {
      output.store(call, own_token, add_slices(partial + (thread_index() * slices)),
                   add_slices(partial + ((thread_index() ^ 8) * slices)), residual);
    }
    if (tile >= geometry.tiles) return;
    output = column_of(tile);
    if (output.exists(call)) residual = output.residual(call, own_token);
  }
}

/// With several `sites`, each has one token.
template <class T, class Formats = plain_weights, class Tail, class Sites = whole_weight>
void launch_linear_few(const linear_call<Tail>& call, int tokens, launcher& queue, int sites = 1,
                       const Sites& site_of = {}) {
  const chunk_access access(Formats{}, call.weight);
  const few_geometry geometry = plan_few(call.norm, tiles_of(call), call.weight, tokens, sites,
                                         queue.processors(), queue.shared_bytes());
  constexpr int most_tokens = std::same_as<Sites, whole_weight> ? gpu_layout::few_tokens : 1;
  queue.launch(tokens == 1 ? &linear_few_kernel<T, Formats, 1, Tail, Sites>
                           : &linear_few_kernel<T, Formats, most_tokens, Tail, Sites>,
               {dim3(geometry.blocks, sites), slice_threads, geometry.shared_bytes}, call, geometry, access,
               site_of);
}

}  // namespace stagecraft::cuda_kernels
