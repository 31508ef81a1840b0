#pragma once

#include <cstdint>

#include "stagecraft/kernels/cuda/thread.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// Hopper's asynchronous product of 64 rows, by four neighbouring warps. Each warp's 16 rows of sums lie as
/// those of mma.sync do, in groups of eight columns.
namespace stagecraft::cuda_kernels::wgmma {

/// An operand in shared memory made of 8 x 8 blocks. Add a number of 16-byte units to move it.
__device__ inline std::uint64_t describe(const void* start, std::uint64_t summed_stride_bytes,
                                         std::uint64_t other_stride_bytes) {
  return (other_stride_bytes / 16 << 32U) | (summed_stride_bytes / 16 << 16U) |
         ((shared_address(start) & 0x3ffffU) / 16);
}

/// An operand with swizzled rows of 128 bytes, aligned to 1024.
__device__ inline std::uint64_t describe_swizzled(const void* start) {
  return (1ULL << 62U) | describe(start, 16, 1024);
}

/// Keeps the compiler from moving a use of the sums into the time when a product owns them.
template <int Groups>
__device__ void pin(float (&sums)[Groups][4]) {
#pragma unroll
  for (auto& group : sums)
    asm volatile("" : "+f"(group[0]), "+f"(group[1]), "+f"(group[2]), "+f"(group[3])::"memory");
}

/// Keeps it from putting off the work that makes operands until after the `fence`.
template <int Count>
__device__ void pin(uint4 (&operands)[Count]) {
#pragma unroll
  for (uint4& one : operands) asm volatile("" : "+r"(one.x), "+r"(one.y), "+r"(one.z), "+r"(one.w)::"memory");
}

/// Comes between writing an operand's registers and the product that reads them.
__device__ inline void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int Groups>
__device__ void begin(float (&sums)[Groups][4]) {
  pin(sums);
  fence();
}

__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
__device__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Waits for all but the last `Pending` commits, which must cover those into `sums`.
template <int Pending, int Groups>
__device__ void wait(float (&sums)[Groups][4]) {
  wait<Pending>();
  pin(sums);
}

// Inline PTX needs every register spelled out.
#define STAGECRAFT_SUMS_8(I) "+f"(d[I][0]), "+f"(d[I][1]), "+f"(d[I][2]), "+f"(d[I][3])
#define STAGECRAFT_SUMS_16(I) STAGECRAFT_SUMS_8(I), STAGECRAFT_SUMS_8((I) + 1)
#define STAGECRAFT_SUMS_32(I) STAGECRAFT_SUMS_16(I), STAGECRAFT_SUMS_16((I) + 2)
#define STAGECRAFT_SUMS_64(I) STAGECRAFT_SUMS_32(I), STAGECRAFT_SUMS_32((I) + 4)
#define STAGECRAFT_SUMS_128(I) STAGECRAFT_SUMS_64(I), STAGECRAFT_SUMS_64((I) + 8)
#define STAGECRAFT_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define STAGECRAFT_NAMES_32 STAGECRAFT_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define STAGECRAFT_NAMES_64 \
  STAGECRAFT_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define STAGECRAFT_NAMES_128                                                                          \
  STAGECRAFT_NAMES_64                                                                                 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, " \
  "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define STAGECRAFT_TYPED(N, TYPE, ADD, REST, ...)                                                         \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, " ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPE \
               " {" STAGECRAFT_NAMES_##N "}, " REST "; }"                                                 \
               : STAGECRAFT_SUMS_##N(0)                                                                   \
               : "r"(static_cast<int>(add)), __VA_ARGS__)
#define STAGECRAFT_WGMMA(N, ...)                           \
  if constexpr (is_bf16<T>) {                              \
    STAGECRAFT_TYPED(N, "k16.f32.bf16.bf16", __VA_ARGS__); \
  } else {                                                 \
    STAGECRAFT_TYPED(N, "k16.f32.f16.f16", __VA_ARGS__);   \
  }
#define STAGECRAFT_FROM_REGISTERS(N, ADD, REST) \
  STAGECRAFT_WGMMA(N, ADD, REST, "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(Transposed ? 1 : 0))
#define STAGECRAFT_FP8(N, ADD, REST) \
  STAGECRAFT_TYPED(N, "k32.f32.e4m3.e4m3", ADD, REST, "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))

/// d = a * b, plus d if `add`, with `a` in registers. `b` is `Transposed` if its columns, not its summed
/// index, are adjacent. A width that takes several instructions needs `group_step`, the 16-byte units between
/// groups of columns.
template <class T, int Columns, bool Transposed>
__device__ void multiply_add(float (*d)[4], const uint4& a, std::uint64_t b,
                             [[maybe_unused]] int group_step = 0, bool add = true) {
  constexpr int now = Columns >= 128 ? 128 : (Columns >= 64 ? 64 : (Columns >= 32 ? 32 : 16));
  if constexpr (now == 128) {
    STAGECRAFT_FROM_REGISTERS(128, "%64", "{%65, %66, %67, %68}, %69, add, 1, 1, %70")
  } else if constexpr (now == 64) {
    STAGECRAFT_FROM_REGISTERS(64, "%32", "{%33, %34, %35, %36}, %37, add, 1, 1, %38")
  } else if constexpr (now == 32) {
    STAGECRAFT_FROM_REGISTERS(32, "%16", "{%17, %18, %19, %20}, %21, add, 1, 1, %22")
  } else {
    STAGECRAFT_FROM_REGISTERS(16, "%8", "{%9, %10, %11, %12}, %13, add, 1, 1, %14")
  }
  if constexpr (Columns > now)
    multiply_add<T, Columns - now, Transposed>(d + (now / 8), a, b + (now / 8 * group_step), group_step, add);
}

/// The same for 32 columns of E4M3. The sums keep only about 13 bits from one instruction to the next.
template <int Columns>
__device__ void multiply_fp8(float (*d)[4], const uint4& a, std::uint64_t b, bool add) {
  if constexpr (Columns == 128) {
    STAGECRAFT_FP8(128, "%64", "{%65, %66, %67, %68}, %69, add, 1, 1");
  } else if constexpr (Columns == 64) {
    STAGECRAFT_FP8(64, "%32", "{%33, %34, %35, %36}, %37, add, 1, 1");
  } else {
    static_assert(Columns == 32);
    STAGECRAFT_FP8(32, "%16", "{%17, %18, %19, %20}, %21, add, 1, 1");
  }
}

/// As `multiply_add`, with both in shared memory.
template <class T, int Columns>
__device__ void multiply_shared(float (*d)[4], std::uint64_t a, std::uint64_t b, bool add) {
  static_assert(Columns == 64 || Columns == 128);
  if constexpr (Columns == 128) {
    STAGECRAFT_WGMMA(128, "%64", "%65, %66, add, 1, 1, 0, 0", "l"(a), "l"(b))
  } else {
    STAGECRAFT_WGMMA(64, "%32", "%33, %34, add, 1, 1, 0, 0", "l"(a), "l"(b))
  }
}

#undef STAGECRAFT_FP8
#undef STAGECRAFT_FROM_REGISTERS
#undef STAGECRAFT_WGMMA
#undef STAGECRAFT_TYPED
#undef STAGECRAFT_NAMES_128
#undef STAGECRAFT_NAMES_64
#undef STAGECRAFT_NAMES_32
#undef STAGECRAFT_NAMES_16
#undef STAGECRAFT_SUMS_128
#undef STAGECRAFT_SUMS_64
#undef STAGECRAFT_SUMS_32
#undef STAGECRAFT_SUMS_16
#undef STAGECRAFT_SUMS_8

}  // namespace stagecraft::cuda_kernels::wgmma

#endif
