#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/thread.cuh"

namespace stagecraft::cuda_kernels {

/// One warp's share of a weight: the same run of bytes from each of its block's tiles, read once and in
/// pieces. On Hopper, bulk copies keep a ring in shared memory full, from before the kernel's inputs are
/// ready. Older GPUs read global memory directly.
class weight_stream {
 public:
  static constexpr int piece_chunks = 2;
  static constexpr int piece_bytes = piece_chunks * gpu_layout::chunk_bytes;

  struct extent {
    const std::byte* start;
    int run_bytes;
    int tiles;
    std::int64_t tile_stride;
  };

  /// `ring` has `slots` pieces and `barriers` has `slots` words, both for this warp alone.
  __device__ weight_stream(const extent& share, std::byte* ring, std::uint64_t* barriers, int slots)
      : share_(share), ring_(ring), barriers_(barriers), slots_(slots) {
    if (share_.run_bytes == 0) share_.tiles = 0;
#if __CUDA_ARCH__ >= 900
    if (lane_index() < slots_)
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(barriers_ + lane_index())));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy_));
    if (share_.tiles == 0) let_next_kernel_start();
#pragma unroll 1
    for (int slot = 0; slot < slots_; ++slot) request(slot);
#endif
  }

  /// Asks L2 for the next `pieces` that the ring has no room for.
  __device__ void prefetch([[maybe_unused]] int pieces) const {
#if __CUDA_ARCH__ >= 900
    if (lane_index() >= pieces || share_.tiles == 0) return;
    const int per_run = ceil_div(share_.run_bytes, piece_bytes);
    const int piece = (offset_ / piece_bytes) + lane_index();
    const int tile = piece / per_run;
    const int offset = piece % per_run * piece_bytes;
    if (tile >= share_.tiles) return;
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                     share_.start + (tile * share_.tile_stride) + offset),
                 "r"(min(piece_bytes, share_.run_bytes - offset)), "l"(policy_));
#endif
  }

  /// Waits for the next piece. This lane's fragments are every 32nd from the result.
  __device__ const uint4* front() const {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" ::
            "r"(shared_address(barriers_ + slot_)),
        "r"(parity_)
        : "memory");
    return reinterpret_cast<const uint4*>(ring_ + (slot_ * piece_bytes)) + lane_index();
#else
    return reinterpret_cast<const uint4*>(share_.start + offset_) + lane_index();
#endif
  }

  /// Every lane must have used what it loaded from the piece.
  __device__ void pop() {
#if __CUDA_ARCH__ >= 900
    __syncwarp();
    request(slot_);
    if (++slot_ == slots_) {
      slot_ = 0;
      parity_ ^= 1;
    }
#else
    advance();
#endif
  }

 private:
  __device__ void advance() {
    offset_ += piece_bytes;
    if (offset_ < share_.run_bytes) return;
    offset_ = 0;
    share_.start += share_.tile_stride;
    // With its last copy under way, this warp leaves the memory bus to the next kernel.
    if (--share_.tiles == 0) let_next_kernel_start();
  }

#if __CUDA_ARCH__ >= 900
  __device__ void request(int slot) {
    if (share_.tiles == 0) return;
    if (lane_index() == 0) {
      const int bytes = min(piece_bytes, share_.run_bytes - offset_);
      const std::uint32_t barrier = shared_address(barriers_ + slot);
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
          "[%3], %4;" ::"r"(shared_address(ring_ + (slot * piece_bytes))),
          "l"(share_.start + offset_), "r"(bytes), "r"(barrier), "l"(policy_)
          : "memory");
    }
    advance();
  }
#endif

  extent share_;  ///< What is still to be requested, from `offset_` on.
  int offset_ = 0;
  [[maybe_unused]] std::byte* ring_;
  [[maybe_unused]] std::uint64_t* barriers_;
  [[maybe_unused]] int slots_;
  [[maybe_unused]] int slot_ = 0;
  [[maybe_unused]] int parity_ = 0;
  [[maybe_unused]] std::uint64_t policy_ = 0;
};

}  // namespace stagecraft::cuda_kernels
