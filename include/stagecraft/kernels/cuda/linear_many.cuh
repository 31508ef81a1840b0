#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/linear_tiling.hpp"
#include "stagecraft/kernels/cuda/tile_output.cuh"
#include "stagecraft/kernels/cuda/unpack.cuh"

/// A linear for many tokens on mma.sync, for GPUs without wgmma. It adds in the order of `linear_few`.
namespace stagecraft::cuda_kernels {

/// A block's tile: 16 weight rows for each warp, by `Tokens`; `Stages` chunks are in shared memory at once.
template <int Warps, int Tokens, int Stages>
struct many_tile {
  static constexpr int warps = Warps;
  static constexpr int tokens = Tokens;
  static constexpr int stages = Stages;
  static constexpr int threads = Warps * warp_size;
  static constexpr int input_bytes = Tokens * 128;
  static constexpr int stage_bytes = input_bytes + (Warps * gpu_layout::chunk_bytes);
  static constexpr int shared_bytes = Stages * stage_bytes;
};

/// Adds a warp's 16 weight rows times a chunk of inputs.
template <class T, int Groups>
__device__ void multiply_chunk(float (&sums)[Groups][4], const chunk_operands& weights,
                               const std::byte* inputs) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const uint4 columns = load_matrices(
          inputs + swizzled_offset((group * 8) + (lane_index() % 8), (half * 4) + (lane_index() / 8)));
      multiply_add<T>(sums[group], weights[2 * half], columns.x, columns.y);
      multiply_add<T>(sums[group], weights[(2 * half) + 1], columns.z, columns.w);
    }
  }
}

/// Empty when it is compiled for sm_90a.
template <class T, class Formats, class Tile, class Tail>
__global__ __launch_bounds__(Tile::threads) void linear_many_kernel(
    [[maybe_unused]] const __grid_constant__ linear_call<Tail> call, [[maybe_unused]] int tokens,
    [[maybe_unused]] const __grid_constant__ run_list runs,
    [[maybe_unused]] const __grid_constant__ chunk_access access) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  using namespace gpu_layout;
  let_next_kernel_start();
  std::byte* const shared = dynamic_shared();
  const int warp = warp_index();
  const auto column_tile = static_cast<int>(blockIdx.x);
  token_run own{0, column_tile * Tile::tokens, tokens};
  if (runs.runs != nullptr) {
    wait_for_inputs();
    if (column_tile >= *runs.count) return;
    own = runs.runs[column_tile];
  }
  const int first_token = own.first;
  const int chunks = chunks_of(call.weight.columns);
  const int slice_chunks = slice_chunks_of(call.weight.columns);
  // A warp past the last tile repeats it, and stores nothing.
  const std::int64_t tile = (own.matrix * runs.tiles_each) +
                            min((static_cast<int>(blockIdx.y) * Tile::warps) + warp, tiles_of(call) - 1);
  const int code_vectors = access.code_bytes_in<Formats>() / 16;
  const int record_vectors = is_plain<Formats> ? 0 : access.record_bytes / 16;

  const auto stage_of = [&](int chunk) { return shared + (chunk % Tile::stages * Tile::stage_bytes); };
  const auto weights_of = [&](int chunk) {
    return stage_of(chunk) + Tile::input_bytes + (warp * chunk_bytes);
  };
  const auto request_weights = [&](int chunk) {
    if (chunk >= chunks) return;
    const stored_chunk source = access.find(call.weight.data, tile, chunk);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int vector = (step * warp_size) + lane_index();
      if (vector < code_vectors) copy_async(weights_of(chunk) + (vector * 16), source.codes + (vector * 16));
    }
    if (lane_index() < record_vectors)
      copy_async(weights_of(chunk) + ((code_vectors + lane_index()) * 16),
                 source.record + (lane_index() * 16));
  };
  const auto request_inputs = [&](int chunk) {
    const int part = thread_index() % 8;
    const int column = (chunk * chunk_columns) + (part * 8);
    if (chunk < chunks) {
#pragma unroll
      for (int i = 0; i < Tile::tokens * 8 / Tile::threads; ++i) {
        const int token = (thread_index() / 8) + (i * Tile::threads / 8);
        const bool valid = first_token + token < own.end && column < call.weight.columns;
        copy_async(stage_of(chunk) + swizzled_offset(token, part),
                   valid ? call.input.template row<T>(first_token + token) + column : call.input.data, valid);
      }
    }
    commit_copies();
  };

  for (int chunk = 0; chunk < Tile::stages - 1; ++chunk) request_weights(chunk);
  wait_for_inputs();
  for (int chunk = 0; chunk < Tile::stages - 1; ++chunk) request_inputs(chunk);

  float totals[Tile::tokens / 8][4] = {};
  for (int first = 0; first < chunks; first += slice_chunks) {
    float sums[Tile::tokens / 8][4] = {};
    for (int chunk = first; chunk < min(first + slice_chunks, chunks); ++chunk) {
      wait_for_copies<Tile::stages - 2>();
      __syncthreads();  // Every warp has finished the chunk before, whose stage is filled next.
      request_weights(chunk + Tile::stages - 1);
      request_inputs(chunk + Tile::stages - 1);
      chunk_operands operands;
      with_format<T>(Formats{}, access.format, [&](auto format) {
        unpack_chunk<T>(format, {weights_of(chunk), weights_of(chunk) + (code_vectors * 16)}, access,
                        operands);
      });
      multiply_chunk<T>(sums, operands, stage_of(chunk));
    }
#pragma unroll
    for (int i = 0; i < Tile::tokens / 2; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4];
  }
  __syncthreads();
  const int group = warp / warp_group::warps;
  store_tile<T>(call, totals,
                {shared + (group * Tile::input_bytes),
                 (static_cast<int>(blockIdx.y) * Tile::warps) + (group * warp_group::warps), first_token,
                 min(Tile::tokens, own.end - first_token)});
#endif
}

/// A run may have up to 64 tokens.
template <class T, class Formats = plain_weights, class Tail>
void launch_linear_many(const linear_call<Tail>& call, int tokens, launcher& queue,
                        const run_list& runs = {}) {
  using large = many_tile<8, 128, 5>;
  using small = many_tile<4, 64, 6>;
  const auto grid = [&]<class Tile>(Tile) {
    return dim3(runs.runs != nullptr ? runs.most : ceil_div(tokens, Tile::tokens),
                ceil_div(tiles_of(call), Tile::warps));
  };
  const auto launch = [&]<class Tile>(Tile tile) {
    queue.launch(linear_many_kernel<T, Formats, Tile, Tail>, {grid(tile), Tile::threads, Tile::shared_bytes},
                 call, tokens, runs, chunk_access(Formats{}, call.weight));
  };
  const bool fills_gpu = static_cast<int>(grid(large{}).x * grid(large{}).y) * 3 >= queue.processors() * 2;
  if (runs.runs == nullptr && tokens > small::tokens && fills_gpu &&
      large::shared_bytes <= queue.shared_bytes()) {
    launch(large{});
  } else {
    launch(small{});
  }
}

}  // namespace stagecraft::cuda_kernels
