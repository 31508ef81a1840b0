#pragma once

#include "stagecraft/kernels/cuda/thread.cuh"

namespace stagecraft::cuda_kernels {

/// All threads of `blocks` blocks call this. It is true in the block that arrives last, which then sees what
/// the others wrote before; the counter is left at zero.
__device__ inline bool is_last_block(unsigned& arrivals, int blocks) {
  __syncthreads();
  int before = -1;
  if (thread_index() == 0) {
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&arrivals), "r"(blocks - 1)
                 : "memory");
  }
  return __syncthreads_or(static_cast<int>(before == blocks - 1)) != 0;
}

}  // namespace stagecraft::cuda_kernels
