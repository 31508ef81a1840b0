#pragma once

#include <concepts>
#include <cstdint>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/thread.cuh"

/// Kernels that only move rows. `Bits` is an integer of an element's size.
namespace stagecraft {
namespace cuda_kernels {

inline constexpr int row_threads = 256;

template <class Bits>
__global__ __launch_bounds__(row_threads) void embedding_kernel(const __grid_constant__ embedding_call call,
                                                                const __grid_constant__ batch_view batch) {
  let_next_kernel_start();
  const int token = static_cast<int>(blockIdx.x);
  const int column = (static_cast<int>(blockIdx.y) * row_threads) + thread_index();
  const int row = call.by_position ? batch.positions[token] : batch.id(token);
  const bool valid = column < call.output.width;
  const Bits value =
      valid ? static_cast<const Bits*>(call.table.data)[gpu_layout::packed_index(call.table, row, column)]
            : 0;
  wait_for_inputs();
  if (valid) call.output.row<Bits>(token)[column] = value;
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

template <class Call>
auto row_launcher(void (*kernel)(Call, batch_view)) {
  return [kernel](const Call& call, const step& on) {
    on.queue->launch(
        kernel, {dim3(on.batch.rows_of(call.output), ceil_div(call.output.width, row_threads)), row_threads},
        call, on.batch);
  };
}

}  // namespace cuda_kernels

template <std::same_as<embedding_call> Call>
auto kernel_for(cuda /*backend*/, const Call& /*call*/) {
  return cuda_kernels::row_launcher<Call>(&cuda_kernels::embedding_kernel<std::uint16_t>);
}

template <std::same_as<gather_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  return row_launcher<Call>(call.input.type == element_type::f32 ? &gather_kernel<std::uint32_t>
                                                                 : &gather_kernel<std::uint16_t>);
}

}  // namespace stagecraft
