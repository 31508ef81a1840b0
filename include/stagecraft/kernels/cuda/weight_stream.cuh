#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/async.cuh"

namespace stagecraft::cuda_kernels {

/// One warp's share of a weight: the same run of bytes from each of its block's tiles, read once and in
/// pieces. On Hopper, bulk copies keep a ring in shared memory full, from before the kernel's inputs are
/// ready. Older GPUs read global memory directly.
class weight_stream {
 public:
  struct extent {
    const std::byte* start;
    int run_bytes;
    int tiles;
    std::int64_t tile_stride;
  };

  /// `ring` has `slots` pieces and `barriers` as many, both for this warp alone.
  __device__ weight_stream(const extent& share, std::byte* ring, std::uint64_t* barriers, int slots,
                           int piece_bytes)
      : share_(share), ring_(ring), barriers_(barriers), slots_(slots), piece_bytes_(piece_bytes) {
    if (share_.run_bytes == 0) share_.tiles = 0;
#if __CUDA_ARCH__ >= 900
    if (lane_index() < slots_) barriers_[lane_index()].init(1);
    publish_to_async();
    __syncwarp();
    policy_ = read_once_policy();
    if (share_.tiles == 0) let_next_kernel_start();
#pragma unroll 1
    for (int slot = 0; slot < slots_; ++slot) request(slot);
#endif
  }

  /// Asks L2 for the next `pieces` that the ring has no room for.
  __device__ void prefetch([[maybe_unused]] int pieces) const {
#if __CUDA_ARCH__ >= 900
    if (share_.tiles == 0) return;
    const int per_run = ceil_div(share_.run_bytes, piece_bytes_);
    if ((offset_ / piece_bytes_) + pieces >= share_.tiles * per_run) let_next_kernel_start();
    if (lane_index() >= pieces) return;
    const int piece = (offset_ / piece_bytes_) + lane_index();
    const int tile = piece / per_run;
    const int offset = piece % per_run * piece_bytes_;
    if (tile >= share_.tiles) return;
    prefetch_bulk(share_.start + (tile * share_.tile_stride) + offset,
                  min(piece_bytes_, share_.run_bytes - offset), policy_);
#endif
  }

  /// Waits for the next piece.
  __device__ const std::byte* front() const {
#if __CUDA_ARCH__ >= 900
    barriers_[slot_].wait(parity_);
    return ring_ + (slot_ * piece_bytes_);
#else
    return share_.start + offset_;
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
    offset_ += piece_bytes_;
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
      const int bytes = min(piece_bytes_, share_.run_bytes - offset_);
      barriers_[slot].arrive_expecting(bytes);
      copy_bulk(ring_ + (slot * piece_bytes_), share_.start + offset_, bytes, barriers_[slot], policy_);
    }
    advance();
  }
#endif

  extent share_;  ///< What is still to be requested, from `offset_` on.
  int offset_ = 0;
  [[maybe_unused]] std::byte* ring_;
  [[maybe_unused]] barrier_array barriers_;
  [[maybe_unused]] int slots_;
  int piece_bytes_;
  [[maybe_unused]] int slot_ = 0;
  [[maybe_unused]] int parity_ = 0;
  [[maybe_unused]] std::uint64_t policy_ = 0;
};

}  // namespace stagecraft::cuda_kernels
