#pragma once

#include <cstdint>

#include "stagecraft/kernels/cuda/thread.cuh"

/// What a whole warp does together. In a 16 x 8 accumulator, lane `l` holds rows `l / 4` (elements 0 and 1)
/// and `l / 4 + 8` (elements 2 and 3), at columns `2 * (l % 4)` and the next.
namespace stagecraft::cuda_kernels {

/// Every lane gets the sum of its run of `Lanes`, added in one fixed order.
template <int Lanes = warp_size>
__device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(all_lanes, value, distance);
  return value;
}

/// The largest value among the four lanes that share an accumulator's row.
__device__ inline float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(all_lanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(all_lanes, value, 2));
}

__device__ inline float row_sum(float value) {
  value += __shfl_xor_sync(all_lanes, value, 1);
  return value + __shfl_xor_sync(all_lanes, value, 2);
}

/// Loads four 8 x 8 matrices from shared memory. Lanes 8i to 8i + 7 give the rows of matrix i.
template <bool Transpose = false>
__device__ uint4 load_matrices(const void* row) {
  uint4 result;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w)
                 : "r"(shared_address(row))
                 : "memory");
  }
  return result;
}

#if __CUDA_ARCH__ >= 900
/// The reverse of `load_matrices<true>`.
__device__ inline void store_transposed(void* row, const uint4& matrices) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(matrices.x), "r"(matrices.y), "r"(matrices.z), "r"(matrices.w)
      : "memory");
}
#endif

#define STAGECRAFT_MMA(TYPE)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))

/// sums (16 x 8) += a (16 x 16) * b (16 x 8)
template <class T>
__device__ void multiply_add(float (&sums)[4], const uint4& a, std::uint32_t b_low, std::uint32_t b_high) {
  if constexpr (is_bf16<T>) {
    STAGECRAFT_MMA("bf16");
  } else {
    STAGECRAFT_MMA("f16");
  }
}

#undef STAGECRAFT_MMA

}  // namespace stagecraft::cuda_kernels
