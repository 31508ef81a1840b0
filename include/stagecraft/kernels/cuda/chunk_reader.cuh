#pragma once

#include <cstdint>

#include "stagecraft/kernels/cuda/fp8_inputs.cuh"
#include "stagecraft/kernels/cuda/linear_block.cuh"
#include "stagecraft/kernels/cuda/unpack.cuh"
#include "stagecraft/kernels/cuda/wgmma.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

namespace stagecraft::cuda_kernels {

/// A warp's way through the ring.
template <class T, class Formats, int Tokens, bool Runs>
class chunk_reader {
 public:
  __device__ chunk_reader(const linear_block<Tokens, Runs>& block, const chunk_access& access, int warp)
      : block_(block), access_(access), own_(warp * access.bytes_in<Formats>()) {}

  /// Waits for the next chunk, and loads its weights.
  __device__ void open(chunk_operands& next) const {
    block_.filled(cursor_.slot).wait(cursor_.phase);
    load(next, true);
  }

  /// sums = the products of the next `chunks`, each of which is loaded under those of the one before. `first`
  /// is from `open`, before and, if `more` follow, after.
  __device__ void multiply(float (&sums)[Tokens / 8][4], chunk_operands& first, int chunks, bool more) {
    int done = 0;
    int previous = 0;
    [[maybe_unused]] float2 scales{};
    if constexpr (in_fp8<Formats>) scales = row_scales<T>(block_.weights(cursor_.slot) + own_, access_);
    const auto is_last = [&](const chunk_operands& weights, chunk_operands& next) {
      const std::uint64_t inputs = wgmma::describe_swizzled(block_.inputs(cursor_.slot));
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const bool adds = step > 0 || done > 0;
        if constexpr (in_fp8<Formats>) {
          wgmma::multiply_fp8<Tokens>(sums, weights[step], inputs + (step * 2), adds);
        } else {
          wgmma::multiply_add<T, Tokens, false>(sums, weights[step], inputs + (step * 2), 0, adds);
        }
      }
      wgmma::commit();
      wgmma::wait<1>();
      block_.release(previous, done > 0);
      previous = cursor_.slot;
      cursor_.advance(block_.tiling.stages);
      const bool last = ++done == chunks;
      if (more || !last) block_.filled(cursor_.slot).wait(cursor_.phase);
      load(next, more || !last);
      return last;
    };
    chunk_operands second;
    wgmma::pin(sums);
#pragma unroll 1
    while (!is_last(first, second) && !is_last(second, first)) {
    }
    wgmma::wait<0>(sums);
    block_.release(previous);
    // Copying `second` instead would make ptxas serialise the products.
    if (chunks % 2 == 1) load(first, more);
    if constexpr (in_fp8<Formats>) {
#pragma unroll
      for (int i = 0; i < Tokens / 2; ++i)
        sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y);
    }
  }

  /// The same for coded weights and a wide tile, with no `open`. A warp cannot issue far ahead of the tensor
  /// cores, so it unpacks 16 columns between each two products.
  __device__ void unpack_and_multiply(float (&sums)[Tokens / 8][4], int chunks) {
    chunk_operands weights;
    int previous = 0;
    int done = 0;
    wgmma::pin(sums);
#pragma unroll 1
    do {
      const std::uint64_t inputs = wgmma::describe_swizzled(block_.inputs(cursor_.slot));
      const std::byte* const chunk = block_.weights(cursor_.slot) + own_;
      chunk_codes<T> codes;
      block_.filled(cursor_.slot).wait(cursor_.phase);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        wgmma::wait<3>();  // For the product that last read these registers.
        with_format<T>(Formats{}, access_.format, [&](auto format) {
          if (step == 0) codes.load(format, chunk, access_);
          codes.template expand<1>(format, step, chunk, access_, weights + step);
        });
        wgmma::fence();
        wgmma::multiply_add<T, Tokens, false>(sums, weights[step], inputs + (step * 2), 0,
                                              step > 0 || done > 0);
        wgmma::commit();
      }
      block_.release(previous, done > 0);
      previous = cursor_.slot;
      cursor_.advance(block_.tiling.stages);
    } while (++done < chunks);
    wgmma::wait<0>(sums);
    block_.release(previous);
  }

 private:
  __device__ void load(chunk_operands& weights, [[maybe_unused]] bool arrived) const {
    if constexpr (in_fp8<Formats>) {
#pragma unroll
      for (int step = 0; step < 4; ++step)
        weights[step] = reinterpret_cast<const uint4*>(block_.weights(cursor_.slot, step / 2) +
                                                       own_)[(step % 2 * warp_size) + lane_index()];
    } else {
      with_format<T>(Formats{}, access_.format, [&](auto format) {
        unpack_chunk<T>(format, block_.weights(cursor_.slot) + own_, access_, weights, arrived);
      });
    }
  }

  const linear_block<Tokens, Runs>& block_;
  const chunk_access& access_;
  int own_;
  ring_cursor cursor_;
};

}  // namespace stagecraft::cuda_kernels

#endif
