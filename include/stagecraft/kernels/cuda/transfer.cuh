#pragma once

#include <cstddef>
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

/// A packed batch in pinned memory, whose first word is its length in bytes, and where it goes.
struct batch_transfer {
  const uint4* source;
  uint4* target;
  batch_view batch;  ///< In the source.
  const int* cells;  ///< [tokens], in the source: each token's place in `history`.
  token_id* history;
};

/// As a kernel, the copy can head a graph without a turn to the copy engine. Both buffers hold at least one
/// vector for each thread of the grid.
template <int Threads>
__global__ __launch_bounds__(Threads) void fetch_batch_kernel(const __grid_constant__ batch_transfer from) {
  const int first = (static_cast<int>(blockIdx.x) * Threads) + thread_index();
  const int threads = static_cast<int>(gridDim.x) * Threads;
  // These four loads cross the bus together.
  const unsigned bytes = from.source[0].x;
  const uint4 vector = from.source[first];
  const int token = min(first, from.batch.tokens - 1);
  const int cell = from.cells[token];
  from.history[cell] = from.batch.id(token);
  from.target[first] = vector;
  for (int i = first + threads; i < ceil_div(static_cast<int>(bytes), 16); i += threads)
    from.target[i] = from.source[i];
}

/// The grid has a block for each pool.
template <int Threads>
__global__ __launch_bounds__(Threads, 1) void copy_page_kernel(const page_run* pools, std::byte* cache,
                                                               int from, int to) {
  const page_run pool = pools[blockIdx.x];
  const auto* source = reinterpret_cast<const uint4*>(cache + pool.start_of(from));
  auto* target = reinterpret_cast<uint4*>(cache + pool.start_of(to));
#pragma unroll 4
  for (int i = thread_index(); i < static_cast<int>(pool.page_bytes / sizeof(uint4)); i += Threads)
    target[i] = source[i];
}

}  // namespace stagecraft::cuda_kernels
