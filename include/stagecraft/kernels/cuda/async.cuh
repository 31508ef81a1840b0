#pragma once

#include <cstdint>

#include "stagecraft/kernels/cuda/thread.cuh"

/// Barriers in shared memory, and Hopper's copy engine (TMA).
namespace stagecraft::cuda_kernels {

/// Orders this thread's writes to shared memory before what the copy engine or wgmma does with it next.
__device__ inline void publish_to_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// Its phases are numbered 0, 1, 0, ... One ends when enough threads, and all expected bytes, have arrived.
class phase_barrier {
 public:
  /// `address` is that of a 64-bit word in shared memory.
  __device__ explicit phase_barrier(std::uint32_t address) : address_(address) {}

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address()) : "memory");
  }

  /// Arrives once this thread's calls of `copy_async` so far have finished.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting([[maybe_unused]] int bytes) const {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
#endif
  }

  /// Waits for the end of a phase. On a new barrier, phase 1 counts as over.
  __device__ void wait(int phase) const {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" ::
            "r"(address()),
        "r"(phase)
        : "memory");
#else
    asm volatile(
        "{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra again; "
        "}" ::"r"(address()),
        "r"(phase)
        : "memory");
#endif
  }

  [[nodiscard]] __device__ std::uint32_t address() const { return address_; }

 private:
  std::uint32_t address_;
};

class barrier_array {
 public:
  /// A whole warp calls this. The shuffle keeps the address in a register: left to itself, ptxas works it out
  /// again before each use, from a special register that is slow to read.
  __device__ explicit barrier_array(std::uint64_t* words)
      : first_(__shfl_sync(all_lanes, shared_address(words), 0)) {}

  __device__ phase_barrier operator[](int index) const { return phase_barrier(first_ + (8 * index)); }

 private:
  std::uint32_t first_;
};

/// A place in a ring of slots, and the phase of that slot's barriers.
struct ring_cursor {
  int slot = 0;
  int phase = 0;

  __device__ void advance(int slots) {
    if (++slot < slots) return;
    slot = 0;
    phase ^= 1;
  }
};

/// A barrier for `threads` of a block's threads. Ids run from 1 to 15.
__device__ inline void sync_some(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void arrive_at(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

#if __CUDA_ARCH__ >= 900

/// True for one lane of a whole warp, the same each time. It lets ptxas use the warp's uniform registers.
__device__ inline bool is_elected() {
  unsigned elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

__device__ inline std::uint64_t read_once_policy() {
  std::uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

/// Addresses and `bytes` are multiples of 16. The bytes arrive at `done`. Without a cache policy, the GPU can
/// merge the requests of processors that want the same bytes.
__device__ inline void copy_bulk(void* target, const void* source, int bytes, phase_barrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(target)),
      "l"(source), "r"(bytes), "r"(done.address())
      : "memory");
}

__device__ inline void copy_bulk(void* target, const void* source, int bytes, phase_barrier done,
                                 std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(done.address()), "l"(policy)
      : "memory");
}

/// Brings memory into L2. That is safe even while another kernel writes it.
__device__ inline void prefetch_bulk(const void* source, int bytes, std::uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source), "r"(bytes),
               "l"(policy));
}

#endif

}  // namespace stagecraft::cuda_kernels
