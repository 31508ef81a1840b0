#pragma once

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/linear_output.cuh"

namespace stagecraft {
namespace cuda_kernels {

inline constexpr int map_threads = 256;

/// A thread takes eight neighbouring elements if it can, and otherwise one.
template <class T, class Tail>
__global__ __launch_bounds__(map_threads) void map_kernel(const __grid_constant__ map_call<Tail> call) {
  let_next_kernel_start();
  const int row = static_cast<int>(blockIdx.x);
  const int column =
      ((static_cast<int>(blockIdx.y) * map_threads) + thread_index()) * (has_vectors(call.output) ? 8 : 1);
  const element_access<T> access(call.output);
  wait_for_inputs();
  if (column >= call.output.width) return;
  if (has_vectors(call.output)) {
    const T* const input = call.input.template row<T>(row) + column;
    return finish_vector(call.tail, input, input + (call.tail.paired ? call.output.width : 0), call.output,
                         row, column);
  }
  const float partner = call.tail.paired ? access.load(call.input, row, call.output.width + column) : 0;
  const float residual = call.tail.residual.width > 0 ? access.load(call.tail.residual, row, column) : 0;
  access.store(call.output, row, column,
               call.tail(access.load(call.input, row, column), partner, residual, access));
}

}  // namespace cuda_kernels

template <class Tail>
auto kernel_for(cuda /*backend*/, const map_call<Tail>& call) {
  using namespace cuda_kernels;
  // Either instantiation serves fp32.
  const auto kernel =
      call.input.type == element_type::f16 ? &map_kernel<__half, Tail> : &map_kernel<__nv_bfloat16, Tail>;
  return [kernel](const map_call<Tail>& bound, const step& on) {
    const int block_columns = map_threads * (has_vectors(bound.output) ? 8 : 1);
    on.queue->launch(
        kernel,
        {dim3(on.batch.rows_of(bound.input), ceil_div(bound.output.width, block_columns)), map_threads},
        bound);
  };
}

}  // namespace stagecraft
