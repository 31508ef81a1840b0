#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "stagecraft/core/tensor.hpp"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "stagecraft needs sm_80 or later: set CMAKE_CUDA_ARCHITECTURES, for example to 80;90a"
#endif

/// What one thread does: conversions, asynchronous copies, and its part in a chain of kernels.
namespace stagecraft::cuda_kernels {

inline constexpr int warp_size = 32;
inline constexpr unsigned all_lanes = 0xffffffffU;

__device__ inline int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }
/// The shuffle tells the compiler that all lanes agree.
__device__ inline int warp_index() { return __shfl_sync(all_lanes, thread_index() / warp_size, 0); }

/// The next kernel may start once every block of this one has called this, or ended.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Returns when the kernels before have ended and their writes can be seen.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline std::byte* dynamic_shared() {
  extern __shared__ __align__(1024) std::byte stagecraft_shared[];
  return stagecraft_shared;
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Brings the 32 bytes round an address into this processor's own cache.
__device__ inline void prefetch_near(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// Starts copying 16 bytes to shared memory; or zeros, without touching `source`, unless `valid`.
__device__ inline void copy_async(void* target, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's committed groups of copies are unfinished.
template <int Pending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <class T>
inline constexpr bool is_bf16 = std::is_same_v<T, __nv_bfloat16>;

template <class T>
__device__ float round_to(float value) {
  return static_cast<float>(static_cast<T>(value));
}

template <class T>
__device__ std::uint32_t pack(float low, float high) {
  if constexpr (is_bf16<T>) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (static_cast<std::uint32_t>(pair.y) << 16U);
  } else {
    const __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | (static_cast<std::uint32_t>(pair.y) << 16U);
  }
}

template <class T>
__device__ float2 unpack(std::uint32_t pair) {
  if constexpr (is_bf16<T>) {
    return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xffff0000U)};
  } else {
    return __half22float2(
        __half2_raw{static_cast<std::uint16_t>(pair), static_cast<std::uint16_t>(pair >> 16U)});
  }
}

template <class T>
__device__ void unpack8(const uint4 bits, float (&values)[8]) {
  const std::uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(words[i]);
    values[2 * i] = pair.x;
    values[(2 * i) + 1] = pair.y;
  }
}

template <class T>
__device__ uint4 pack8(const float (&values)[8]) {
  return {pack<T>(values[0], values[1]), pack<T>(values[2], values[3]), pack<T>(values[4], values[5]),
          pack<T>(values[6], values[7])};
}

/// Eight values in one 16-byte access.
template <class T>
__device__ void load8(const T* source, float (&values)[8]) {
  unpack8<T>(*reinterpret_cast<const uint4*>(source), values);
}

template <class T>
__device__ void store8(T* target, const float (&values)[8]) {
  *reinterpret_cast<uint4*>(target) = pack8<T>(values);
}

/// Elements of a tensor that holds `T` or, as logits do, fp32.
template <class T>
struct element_access {
  bool wide;

  __device__ explicit element_access(const tensor& values) : wide(values.type == element_type::f32) {}

  __device__ float load(const tensor& values, int row, int column) const {
    return wide ? values.row<float>(row)[column] : static_cast<float>(values.row<T>(row)[column]);
  }
  __device__ void store(const tensor& values, int row, int column, float value) const {
    if (wide) {
      values.row<float>(row)[column] = value;
    } else {
      values.row<T>(row)[column] = static_cast<T>(value);
    }
  }
  /// Rounds as a store would.
  __device__ float operator()(float value) const { return wide ? value : round_to<T>(value); }
};

}  // namespace stagecraft::cuda_kernels
