#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/warp.cuh"

namespace stagecraft::cuda_kernels {

/// Where the 16 bytes `part` of `token` lie in a tile of inputs: rows of 128 bytes, swizzled as wgmma
/// expects.
__device__ inline int swizzled_offset(int token, int part) {
  return (token * 128) + ((part ^ (token % 8)) * 16);
}

/// Call between this thread's finished copies to a tile and the barrier that shares it.
__device__ inline void publish_tile() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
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
    // The 128-byte swizzle, 1024 bytes between groups of eight rows, and the address; all in 16-byte units.
    const std::uint64_t descriptor =
        (1ULL << 62U) | (64ULL << 32U) | (1ULL << 16U) | ((shared_address(tile) & 0x3ffffU) >> 4U);
    pin();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int first = 0; first < Tokens; first += 64)
        multiply_64(sums + (first / 8), weights[step], descriptor + (first * 8) + (step * 2));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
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
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
#endif
  }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
 private:
  /// Keeps the compiler from moving a use of the sums into the time when wgmma owns them.
  __device__ void pin() {
#pragma unroll
    for (auto& group : sums)
      asm volatile("" : "+f"(group[0]), "+f"(group[1]), "+f"(group[2]), "+f"(group[3])::"memory");
  }

#define STAGECRAFT_SUMS(I) "+f"(d[I][0]), "+f"(d[I][1]), "+f"(d[I][2]), "+f"(d[I][3])
#define STAGECRAFT_WGMMA(TYPE)                                                                              \
  asm volatile(                                                                                             \
      "{ .reg .pred add; setp.eq.u32 add, 0, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE  \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "        \
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, add, 1, 1, " \
      "0; }"                                                                                                \
      : STAGECRAFT_SUMS(0), STAGECRAFT_SUMS(1), STAGECRAFT_SUMS(2), STAGECRAFT_SUMS(3), STAGECRAFT_SUMS(4), \
        STAGECRAFT_SUMS(5), STAGECRAFT_SUMS(6), STAGECRAFT_SUMS(7)                                          \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor))

  __device__ static void multiply_64(float (*d)[4], const uint4& a, std::uint64_t descriptor) {
    if constexpr (is_bf16<T>) {
      STAGECRAFT_WGMMA("bf16");
    } else {
      STAGECRAFT_WGMMA("f16");
    }
  }

#undef STAGECRAFT_WGMMA
#undef STAGECRAFT_SUMS
#endif
};

}  // namespace stagecraft::cuda_kernels
