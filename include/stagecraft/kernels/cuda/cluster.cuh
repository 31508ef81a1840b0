#pragma once

#include <cstdint>

#include "stagecraft/kernels/cuda/async.cuh"

#if __CUDA_ARCH__ >= 900

/// Writes to the shared memory of another block of a cluster. That block must have started and not ended.
namespace stagecraft::cuda_kernels::cluster {

/// Every thread of the cluster calls it. Barriers that were initialised before can then be reached.
__device__ inline void sync() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; "
      "barrier.cluster.wait.aligned;" ::
          : "memory");
}

__device__ inline std::uint32_t address_in(int rank, std::uint32_t own_address) {
  std::uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own_address), "r"(rank));
  return address;
}

/// At the barrier whose `address_in` is given. The condition costs no branch.
__device__ inline void arrive(std::uint32_t address, bool condition) {
  asm volatile(
      "{ .reg .pred go; setp.ne.u32 go, %1, 0; @go mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
          address),
      "r"(static_cast<int>(condition))
      : "memory");
}

/// Writes `target[index]`. The 16 bytes arrive at that block's `done`.
__device__ inline void send(int rank, const float4* target, int index, const float (&values)[4],
                            phase_barrier done) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          address_in(rank, shared_address(target)) + (index * 16)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(address_in(rank, done.address()))
      : "memory");
}

}  // namespace stagecraft::cuda_kernels::cluster

#endif
