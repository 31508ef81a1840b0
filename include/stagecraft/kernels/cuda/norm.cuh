#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/warp.cuh"

namespace stagecraft {
namespace cuda_kernels {

inline constexpr int slice_threads = gpu_layout::slices * warp_size;

/// The columns of a row that one of a block's eight warps works on.
struct column_slice {
  int first;
  int count;

  __device__ column_slice(int columns, int warp) {
    const int longest = gpu_layout::slice_chunks_of(columns) * gpu_layout::chunk_columns;
    first = min(warp * longest, columns);
    count = min(longest, columns - first);
  }
};

/// Normalises up to eight rows. All eight warps call it, and each gives pointers to its own slice: of the
/// rows, which lie `stride` apart and may be normalised in place, and of the weight and bias.
template <class T>
__device__ void block_normalize(const norm_settings& norm, int rows, int width, int count, int stride, const T* input,
                                const T* weight, const T* bias, T* output) {
  __shared__ __align__(16) float partial[2][gpu_layout::few_tokens][gpu_layout::slices];
  const int warp = warp_index();
  const int first = lane_index() * 8;
  const float inverse_width = 1 / static_cast<float>(width);

  const auto sum_slices = [&](int moment, auto mean_of) {
    for (int row = 0; row < rows; ++row) {
      const float mean = mean_of(row);
      float sum = 0;
      for (int column = first; column < count; column += warp_size * 8) {
        float values[8];
        load8(input + (row * stride) + column, values);
#pragma unroll
        for (const float value : values) sum = moment == 0 ? sum + value : fmaf(value - mean, value - mean, sum);
      }
      sum = warp_sum(sum);
      if (lane_index() == 0) partial[moment][row][warp] = sum;
    }
    __syncthreads();
  };
  const auto average = [&](int moment, int row) {
    const float* p = partial[moment][row];
    return __fmul_rn(((p[0] + p[1]) + (p[2] + p[3])) + ((p[4] + p[5]) + (p[6] + p[7])), inverse_width);
  };
  const auto mean_of = [&](int row) { return norm.centred ? average(0, row) : 0; };

  if (norm.centred) sum_slices(0, [](int) { return 0.0F; });
  sum_slices(1, mean_of);
  for (int row = 0; row < rows; ++row) {
    const float mean = mean_of(row);
    const float scale = rsqrtf(average(1, row) + norm.epsilon);
    for (int column = first; column < count; column += warp_size * 8) {
      float values[8];
      float weights[8];
      float biases[8] = {};
      load8(input + (row * stride) + column, values);
      load8(weight + column, weights);
      if (norm.bias != nullptr) load8(bias + column, biases);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = fmaf((values[i] - mean) * scale, weights[i], biases[i]);
      store8(output + (row * stride) + column, values);
    }
  }
}

template <class T>
__global__ __launch_bounds__(slice_threads) void norm_kernel(const __grid_constant__ norm_call call) {
  let_next_kernel_start();
  const column_slice slice(call.input.width, warp_index());
  const int row = static_cast<int>(blockIdx.x);
  wait_for_inputs();
  block_normalize(call.norm, 1, call.input.width, slice.count, 0, call.input.row<T>(row) + slice.first,
                  static_cast<const T*>(call.norm.weight) + slice.first, static_cast<const T*>(call.norm.bias) + slice.first,
                  call.output.row<T>(row) + slice.first);
}

inline void require_whole_vectors(std::string_view op, const tensor& values) {
  require(values.width % 8 == 0, "{}: the input width is {}; the cuda back end needs a multiple of 8", op, values.width);
}

}  // namespace cuda_kernels

template <std::same_as<norm_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  require_whole_vectors("norm", call.input);
  const auto kernel = for_type(call.input.type, []<class T>(T) { return &norm_kernel<T>; });
  return [kernel](const Call& bound, const step& on) {
    on.queue->launch(kernel, {dim3(on.batch.rows_of(bound.input)), slice_threads}, bound);
  };
}

}  // namespace stagecraft
