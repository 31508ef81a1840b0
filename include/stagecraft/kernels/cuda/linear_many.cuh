#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/async.cuh"
#include "stagecraft/kernels/cuda/chunk_product.cuh"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/linear_output.cuh"

/// A linear for many tokens: a tensor-core GEMM on the same packed weights as `linear_few`, adding in the
/// same order.
namespace stagecraft::cuda_kernels {

/// A block's tile: 16 weight rows for each warp, by `Tokens`; `Stages` chunks are in shared memory at once.
template <int Warps, int Tokens, int Stages>
struct many_tile {
  static constexpr int warps = Warps;
  static constexpr int tokens = Tokens;
  static constexpr int stages = Stages;
  static constexpr int threads = Warps * warp_size;
  static constexpr int rows = Warps * gpu_layout::tile_rows;
  static constexpr int input_bytes = Tokens * 128;
  static constexpr int stage_bytes = input_bytes + (Warps * gpu_layout::chunk_bytes);
  static constexpr int shared_bytes = Stages * stage_bytes;
  static constexpr int sum_stride = rows + 4;
  static_assert(Tokens * sum_stride * 4 <= shared_bytes);
};

/// Takes the block's sums through shared memory, so that neighbouring threads store neighbouring columns.
template <class T, class Tile, class Tail>
__device__ void store_tile(const linear_call<Tail>& call, const float (&totals)[Tile::tokens / 8][4],
                           int first_token, int tokens) {
  float* const sums = reinterpret_cast<float*>(dynamic_shared());
  const int first_row = (warp_index() * gpu_layout::tile_rows) + (lane_index() / 4);
  __syncthreads();
#pragma unroll
  for (int group = 0; group < Tile::tokens / 8; ++group) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[(((group * 8) + (lane_index() % 4 * 2) + (i % 2)) * Tile::sum_stride) + first_row + (i / 2 * 8)] =
          totals[group][i];
    }
  }
  __syncthreads();

  const int per_tile = output_column<T, Tail>::per_tile(call);
  const int columns = per_tile * Tile::warps;
  const int column = thread_index() % columns;
  const int row = (column / per_tile * gpu_layout::tile_rows) + (column % per_tile);
  const output_column<T, Tail> output(call, (static_cast<int>(blockIdx.y) * columns) + column);
  if (!output.exists(call)) return;
  constexpr int batch = 8;
  const int count = min(Tile::tokens, tokens - first_token);
  for (int first = thread_index() / columns * batch; first < count;
       first += Tile::threads / columns * batch) {
    float residuals[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i)
      residuals[i] = output.residual(call, first_token + min(first + i, count - 1));
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const float* sum = sums + ((first + i) * Tile::sum_stride);
      if (first + i < count)
        output.store(call, first_token + first + i, sum[row], sum[row ^ 8], residuals[i]);
    }
  }
}

template <class T, class Tile, class Tail>
__global__ __launch_bounds__(Tile::threads) void linear_many_kernel(
    const __grid_constant__ linear_call<Tail> call, int tokens) {
  using namespace gpu_layout;
  let_next_kernel_start();
  std::byte* const shared = dynamic_shared();
  const int warp = warp_index();
  const int first_token = static_cast<int>(blockIdx.x) * Tile::tokens;
  const int chunks = chunks_of(call.weight.columns);
  const int slice_chunks = slice_chunks_of(call.weight.columns);
  // A warp past the last tile repeats it, and stores nothing.
  const std::int64_t tile =
      min((static_cast<int>(blockIdx.y) * Tile::warps) + warp, ceil_div(call.weight.rows, tile_rows) - 1);
  const uint4* const weights =
      static_cast<const uint4*>(call.weight.data) + (tile * chunks * 4 * warp_size) + lane_index();

  const auto stage_of = [&](int chunk) { return shared + (chunk % Tile::stages * Tile::stage_bytes); };
  const auto fragments_of = [&](int chunk) {
    return reinterpret_cast<uint4*>(stage_of(chunk) + Tile::input_bytes + (warp * chunk_bytes)) +
           lane_index();
  };
  const auto request_weights = [&](int chunk) {
    if (chunk >= chunks) return;
#pragma unroll
    for (int step = 0; step < 4; ++step)
      copy_async(fragments_of(chunk) + (step * warp_size), weights + (((chunk * 4) + step) * warp_size));
  };
  const auto request_inputs = [&](int chunk) {
    const int part = thread_index() % 8;
    const int column = (chunk * chunk_columns) + (part * 8);
    if (chunk < chunks) {
#pragma unroll
      for (int i = 0; i < Tile::tokens * 8 / Tile::threads; ++i) {
        const int token = (thread_index() / 8) + (i * Tile::threads / 8);
        const bool valid = first_token + token < tokens && column < call.weight.columns;
        copy_async(stage_of(chunk) + swizzled_offset(token, part),
                   valid ? call.input.template row<T>(first_token + token) + column : call.input.data, valid);
      }
    }
    commit_copies();
  };
  // Waits for a chunk. Past the barrier, every warp has finished the chunk two before it.
  const auto receive = [&](int chunk) {
    wait_for_copies<Tile::stages - 3>();
    publish_to_async();
    __syncthreads();
    request_weights(chunk + Tile::stages - 2);
    request_inputs(chunk + Tile::stages - 2);
  };

  for (int chunk = 0; chunk < Tile::stages - 2; ++chunk) request_weights(chunk);
  wait_for_inputs();
  for (int chunk = 0; chunk < Tile::stages - 2; ++chunk) request_inputs(chunk);

  chunk_product<T, Tile::tokens> product;
  float totals[Tile::tokens / 8][4] = {};
  receive(0);
  for (int first = 0; first < chunks; first += slice_chunks) {
    for (int chunk = first; chunk < min(first + slice_chunks, chunks); ++chunk) {
      uint4 fragments[4];
#pragma unroll
      for (int step = 0; step < 4; ++step) fragments[step] = fragments_of(chunk)[step * warp_size];
      product.start(fragments, stage_of(chunk));
      receive(chunk + 1);
      product.finish();
    }
#pragma unroll
    for (int group = 0; group < Tile::tokens / 8; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        totals[group][i] += product.sums[group][i];
        product.sums[group][i] = 0;
      }
    }
  }
  store_tile<T, Tile>(call, totals, first_token, tokens);
}

template <class T, class Tail>
void launch_linear_many(const linear_call<Tail>& call, int tokens, launcher& queue) {
  using large = many_tile<8, 128, 6>;
  using small = many_tile<4, 64, 6>;
  const auto grid = [&]<class Tile>(Tile) {
    return dim3(ceil_div(tokens, Tile::tokens), ceil_div(call.weight.rows, Tile::rows));
  };
  const auto launch = [&]<class Tile>(Tile tile) {
    queue.launch(linear_many_kernel<T, Tile, Tail>, {grid(tile), Tile::threads, Tile::shared_bytes}, call,
                 tokens);
  };
  const bool fills_gpu = static_cast<int>(grid(large{}).x * grid(large{}).y) * 3 >= queue.processors() * 2;
  if (tokens > small::tokens && fills_gpu && large::shared_bytes <= queue.shared_bytes()) {
    launch(large{});
  } else {
    launch(small{});
  }
}

}  // namespace stagecraft::cuda_kernels
