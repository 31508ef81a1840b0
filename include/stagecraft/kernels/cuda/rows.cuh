#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/unpack.cuh"

/// Kernels that only move rows. `Bits` is an integer of an element's size.
namespace stagecraft {
namespace cuda_kernels {

inline constexpr int row_threads = 256;

inline launch_shape for_each_row(const tensor& values, int threads, const step& on) {
  return {dim3(on.batch.rows_of(values), ceil_div(threads, row_threads)), row_threads};
}

template <class Bits>
__global__ __launch_bounds__(row_threads) void embedding_kernel(const __grid_constant__ embedding_call call,
                                                                const __grid_constant__ batch_view batch) {
  let_next_kernel_start();
  const int token = static_cast<int>(blockIdx.x);
  const int column = (static_cast<int>(blockIdx.y) * row_threads) + thread_index();
  const int row = call.row_of(batch, token);
  const bool valid = column < call.output.width;
  const Bits value =
      valid && row >= 0
          ? static_cast<const Bits*>(call.table.data)[gpu_layout::packed_index(call.table, row, column)]
          : 0;
  wait_for_inputs();
  if (valid) call.output.row<Bits>(token)[column] = value;
}

/// A warp unpacks a whole chunk, of which four lanes have the token's row.
template <class T, class Formats>
__global__ __launch_bounds__(row_threads) void coded_embedding_kernel(
    const __grid_constant__ embedding_call call, const __grid_constant__ batch_view batch,
    const __grid_constant__ chunk_access access) {
  using namespace gpu_layout;
  let_next_kernel_start();
  const int token = static_cast<int>(blockIdx.x);
  const int chunks = chunks_of(call.output.width);
  const int chunk =
      min(((static_cast<int>(blockIdx.y) * row_threads) + thread_index()) / warp_size, chunks - 1);
  const int held = call.row_of(batch, token);
  const int row = max(held, 0);
  const stored_chunk stored = access.find(call.table.data, row / tile_rows, chunk);
  chunk_operands values;
  with_format<T>(Formats{}, access.format,
                 [&](auto format) { unpack_chunk<T>(format, stored, access, values); });
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const operand_site site{i};
    const int column = (chunk * chunk_columns) + site.column();
    if (site.row() == row % tile_rows && column < call.output.width)
      *reinterpret_cast<std::uint32_t*>(call.output.row<T>(token) + column) = held < 0 ? 0 : site.in(values);
  }
}

template <class T, class Formats>
void launch_embedding(const embedding_call& call, const step& on) {
  if constexpr (is_plain<Formats>) {
    on.queue->launch(&embedding_kernel<std::uint16_t>, for_each_row(call.output, call.output.width, on), call,
                     on.batch);
  } else {
    on.queue->launch(&coded_embedding_kernel<T, Formats>,
                     for_each_row(call.output, gpu_layout::chunks_of(call.output.width) * warp_size, on),
                     call, on.batch, chunk_access(Formats{}, call.table));
  }
}

template <class Bits>
__global__ __launch_bounds__(row_threads) void reorder_kernel(const __grid_constant__ tensor input,
                                                              const float* order, Bits* output) {
  let_next_kernel_start();
  const int row = static_cast<int>(blockIdx.x);
  const int column = min((static_cast<int>(blockIdx.y) * row_threads) + thread_index(), input.width - 1);
  const auto source = static_cast<int>(order[column]);
  wait_for_inputs();
  output[(std::int64_t{row} * input.width) + column] = input.row<Bits>(row)[source];
}

/// Copies `input` to `scratch`, with its columns in a weight's order.
template <class T>
tensor reorder_columns(tensor input, const float* order, void* scratch, const step& on) {
  on.queue->launch(&reorder_kernel<T>, for_each_row(input, input.width, on), input, order,
                   static_cast<T*>(scratch));
  input.data = scratch;
  return input;
}

template <class Bits>
__global__ __launch_bounds__(row_threads) void gather_kernel(const __grid_constant__ gather_call call,
                                                             const __grid_constant__ batch_view batch) {
  let_next_kernel_start();
  const int output = static_cast<int>(blockIdx.x);
  const int column = (static_cast<int>(blockIdx.y) * row_threads) + thread_index();
  const int token = batch.requests[output].token;
  wait_for_inputs();
  if (column < call.output.width) call.output.row<Bits>(output)[column] = call.input.row<Bits>(token)[column];
}

template <class Bits>
void launch_gather(const gather_call& call, const step& on) {
  on.queue->launch(&gather_kernel<Bits>, for_each_row(call.output, call.output.width, on), call, on.batch);
}

}  // namespace cuda_kernels

template <std::derived_from<cuda> Backend, std::same_as<embedding_call> Call>
auto kernel_for(Backend /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  return for_weight<Backend>(call.output.type, call.table, []<class T, class Formats>(T, Formats) {
    return &launch_embedding<T, Formats>;
  });
}

template <std::same_as<gather_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  return call.input.type == element_type::f32 ? &launch_gather<std::uint32_t> : &launch_gather<std::uint16_t>;
}

}  // namespace stagecraft
