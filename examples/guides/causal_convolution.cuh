#pragma once

#include "causal_convolution.hpp"

namespace guide {

template <class T>
__global__ void convolve_kernel(const __grid_constant__ op_data data) {
  const int channel = static_cast<int>((blockIdx.x * blockDim.x) + threadIdx.x);
  if (channel < data.output.width) convolve<T>(data, static_cast<int>(blockIdx.y), channel);
}

struct gpu_convolution : causal_convolution {
  using causal_convolution::operator();

  void operator()(stagecraft::cuda /*on*/, const op_data& data) const {
    const auto kernel =
        data.output.type == element_type::f16 ? convolve_kernel<__half> : convolve_kernel<__nv_bfloat16>;
    const dim3 blocks(ceil_div(data.output.width, 128), data.batch.sequences);
    kernel<<<blocks, 128, 0, static_cast<cudaStream_t>(data.stream)>>>(data);
  }
};

}  // namespace guide
