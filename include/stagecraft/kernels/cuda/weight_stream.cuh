#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/async.cuh"
#include "stagecraft/kernels/cuda/chunk.cuh"
#include "stagecraft/kernels/cuda/few_geometry.cuh"

namespace stagecraft::cuda_kernels {

/// One warp's share of a weight: the same run of chunks from each of its block's tiles, read once and in
/// pieces. On Hopper, bulk copies keep a ring in shared memory full, from before the kernel's inputs are
/// ready. Older GPUs read global memory directly.
template <class Formats>
class weight_stream {
 public:
  struct extent {
    stored_chunk start;
    int chunks;
    int tiles;
    std::int64_t tile_stride;
  };

  /// `ring` and `barriers` have room for the geometry's slots, and are for this warp alone.
  __device__ weight_stream(const extent& share, const few_geometry& geometry, const chunk_access& access,
                           std::byte* ring, std::uint64_t* barriers)
      : share_(share), geometry_(geometry), access_(access), ring_(ring), barriers_(barriers) {
    if (share_.chunks == 0) share_.tiles = 0;
#if __CUDA_ARCH__ >= 900
    if (lane_index() < geometry_.slots) barriers_[lane_index()].init(1);
    publish_to_async();
    __syncwarp();
    policy_ = read_once_policy();
    if (share_.tiles == 0) let_next_kernel_start();
    request_slots(0, geometry_.early_slots);
#endif
  }

  [[nodiscard]] __device__ int piece_chunks() const {
    return is_plain<Formats> ? few_tuning::plain_piece_chunks : geometry_.piece_chunks;
  }

  /// Asks L2 for the codes of the next pieces.
  __device__ void prefetch() const {
#if __CUDA_ARCH__ >= 900
    if (share_.tiles == 0) return;
    const int per_run = ceil_div(share_.chunks, piece_chunks());
    const int next = chunk_ / piece_chunks();
    if (next + geometry_.prefetch_pieces >= share_.tiles * per_run) let_next_kernel_start();
    const int tile = (next + lane_index()) / per_run;
    const int chunk = (next + lane_index()) % per_run * piece_chunks();
    if (lane_index() >= geometry_.prefetch_pieces || tile >= share_.tiles) return;
    prefetch_bulk(share_.start.codes + (tile * share_.tile_stride) + (chunk * code_bytes()),
                  min(piece_chunks(), share_.chunks - chunk) * code_bytes(), policy_);
#endif
  }

  /// Requests the rest of the ring. A processor's loads come back in order, so this follows the request for
  /// the inputs.
  __device__ void fill() { request_slots(geometry_.early_slots, geometry_.slots); }

  /// Waits for the next piece, and gives its first chunk.
  __device__ stored_chunk front() const {
#if __CUDA_ARCH__ >= 900
    barriers_[cursor_.slot].wait(cursor_.phase);
    return {codes_of(cursor_.slot), record_of(cursor_.slot)};
#else
    return source();
#endif
  }

  /// Every lane must have used what it loaded from the piece.
  __device__ void pop() {
#if __CUDA_ARCH__ >= 900
    __syncwarp();
    request(cursor_.slot);
    cursor_.advance(geometry_.slots);
#else
    advance();
#endif
  }

 private:
  [[nodiscard]] __device__ int code_bytes() const { return access_.code_bytes_in<Formats>(); }
  [[nodiscard]] __device__ std::byte* codes_of(int slot) const {
    return ring_ + (slot * geometry_.slot_bytes);
  }
  [[nodiscard]] __device__ std::byte* record_of(int slot) const {
    return codes_of(slot) + (piece_chunks() * code_bytes());
  }
  [[nodiscard]] __device__ stored_chunk source() const {
    return {share_.start.codes + (chunk_ * code_bytes()),
            share_.start.record + (chunk_ * access_.record_step)};
  }

  __device__ void advance() {
    chunk_ += piece_chunks();
    if (chunk_ < share_.chunks) return;
    chunk_ = 0;
    share_.start = {share_.start.codes + share_.tile_stride, share_.start.record + share_.tile_stride};
    // With its last copy under way, this warp leaves the memory bus to the next kernel.
    if (--share_.tiles == 0) let_next_kernel_start();
  }

  __device__ void request_slots(int first, int end) {
#pragma unroll 1
    for (int slot = first; slot < end; ++slot) request(slot);
  }

  __device__ void request([[maybe_unused]] int slot) {
#if __CUDA_ARCH__ >= 900
    if (share_.tiles == 0) return;
    if (is_elected()) {
      const int chunks = min(piece_chunks(), share_.chunks - chunk_);
      const int record_bytes = is_plain<Formats> ? 0 : access_.bytes_of_records(chunks);
      barriers_[slot].arrive_expecting((chunks * code_bytes()) + record_bytes);
      copy_bulk(codes_of(slot), source().codes, chunks * code_bytes(), barriers_[slot], policy_);
      if constexpr (!is_plain<Formats>)
        copy_bulk(record_of(slot), source().record, record_bytes, barriers_[slot], policy_);
    }
    advance();
#endif
  }

  extent share_;  ///< What is still to be requested, from `chunk_` on.
  int chunk_ = 0;
  const few_geometry& geometry_;
  const chunk_access& access_;
  std::byte* ring_;
  [[maybe_unused]] barrier_array barriers_;
  [[maybe_unused]] ring_cursor cursor_;
  [[maybe_unused]] std::uint64_t policy_ = 0;
};

}  // namespace stagecraft::cuda_kernels
