#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/warp.cuh"
#include "stagecraft/kernels/cuda/wgmma.cuh"

namespace stagecraft::cuda_kernels {

/// Where the 16 bytes `part` of `token` lie in a tile of inputs: rows of 128 bytes, swizzled as wgmma
/// expects.
__device__ inline int swizzled_offset(int token, int part) {
  return (token * 128) + ((part ^ (token % 8)) * 16);
}

/// A warp's 16 weight rows times `Tokens` tokens. Four neighbouring warps work as one: through wgmma on
/// sm_90a and through mma.sync elsewhere, which give the same bits.
template <class T, int Tokens>
struct chunk_product {
  float sums[Tokens / 8][4] = {};

  /// Starts adding the products of one chunk of 64 columns. `tile` is aligned to 1024 bytes, and neither it
  /// nor `weights` may change before `finish`.
  __device__ void start(const uint4 (&weights)[4], const std::byte* tile) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const std::uint64_t descriptor = wgmma::describe_swizzled(tile);
    wgmma::begin(sums);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      wgmma::multiply_add<T, Tokens, false>(sums, weights[step], descriptor + (step * 2));
    wgmma::commit();
#else
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int group = 0; group < Tokens / 8; ++group) {
        const uint4 inputs = load_matrices(
            tile + swizzled_offset((group * 8) + (lane_index() % 8), (half * 4) + (lane_index() / 8)));
        multiply_add<T>(sums[group], weights[2 * half], inputs.x, inputs.y);
        multiply_add<T>(sums[group], weights[(2 * half) + 1], inputs.z, inputs.w);
      }
    }
#endif
  }

  __device__ void finish() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    wgmma::wait<0>(sums);
#endif
  }
};

}  // namespace stagecraft::cuda_kernels
