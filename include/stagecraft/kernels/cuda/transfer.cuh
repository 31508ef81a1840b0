#pragma once

#include <cstdint>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/thread.cuh"

/// Kernels that bring weights and batches from the host.
namespace stagecraft::cuda_kernels {

inline constexpr int transfer_threads = 256;

template <class T, class Stored>
__global__ __launch_bounds__(transfer_threads) void pack_kernel(const __grid_constant__ weight_piece piece,
                                                                const void* source) {
  const int index = (static_cast<int>(blockIdx.x) * transfer_threads) + thread_index();
  const int line = index / piece.line_length;
  const int place = index % piece.line_length;
  if (line >= piece.lines) return;
  const int row = piece.first_row + (piece.transposed ? place : line);
  const int column = piece.first_column + (piece.transposed ? line : place);
  static_cast<T*>(piece.target.data)[gpu_layout::packed_index(piece.target, row, column)] =
      static_cast<T>(static_cast<float>(static_cast<const Stored*>(source)[index]));
}

/// Converts a piece of a checkpoint, which is on the device, to `type` and scatters it into its packed
/// weight.
template <class Piece>
void pack_piece(const Piece& piece, const void* source, element_type type, cudaStream_t stream) {
  const auto kernel = for_type(type, [&]<class T>(T) {
    if (piece.type == element_type::f32) return &pack_kernel<T, float>;
    return for_type(piece.type, []<class Stored>(Stored) { return &pack_kernel<T, Stored>; });
  });
  cudaLaunchConfig_t config{};
  config.gridDim = ceil_div(piece.lines * piece.line_length, transfer_threads);
  config.blockDim = transfer_threads;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, piece, source), "packing a weight");
}

/// Copies a packed batch, whose first word is its length in bytes, from pinned memory. As a kernel it can
/// head a graph without a turn to the copy engine. Both buffers hold at least one vector for each thread.
template <int Threads>
__global__ __launch_bounds__(Threads) void fetch_batch_kernel(const uint4* source, uint4* target) {
  const int vectors = ceil_div(static_cast<int>(source[0].x), 16);
  target[thread_index()] = source[thread_index()];
  for (int i = Threads + thread_index(); i < vectors; i += Threads) target[i] = source[i];
}

}  // namespace stagecraft::cuda_kernels
