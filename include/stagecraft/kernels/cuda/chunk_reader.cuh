#pragma once

#include <cstdint>
#include <type_traits>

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
      : block_(block),
        access_(access),
        own_codes_(warp * (in_fp8<Formats> ? gpu_layout::chunk_bytes : access.code_bytes_in<Formats>())),
        own_record_(warp * access.record_bytes) {}

  /// Waits for the next chunk, and loads its weights.
  __device__ void open(chunk_operands& next) const {
    block_.filled(cursor_.slot).wait(cursor_.phase);
    load(next, true);
  }

  /// With FP8 inputs, those of the chunk that is open. Its sums are not scaled.
  [[nodiscard]] __device__ float2 scales() const { return row_scales<T>(chunk().record, access_); }

  /// sums = the products of the next `chunks`, each of which is loaded under those of the one before. `first`
  /// is from `open`, before and, if `more` follow, after.
  __device__ void multiply(float (&sums)[Tokens / 8][4], chunk_operands& first, int chunks, bool more) {
    int done = 0;
    int previous = 0;
    const auto is_last = [&](const chunk_operands& weights, chunk_operands& next) {
      const int slot = cursor_.slot;
      const bool follows = more || done + 1 < chunks;
      const auto wait_for_next = [&] {
        cursor_.advance(block_.tiling.stages);
        if (follows) block_.filled(cursor_.slot).wait(cursor_.phase);
      };
      [[maybe_unused]] chunk_words words;
      if constexpr (loads_early) {
        wait_for_next();
        early_decoder::load(chunk(), access_, words);
      }
      start_products(sums, weights, slot, done > 0);
      wgmma::wait<1>();
      block_.release(previous, done > 0);
      previous = slot;
      if constexpr (loads_early) {
        finish_unpacking<early_decoder>(words, chunk(), access_, next, follows);
        wgmma::pin(next);
      } else {
        wait_for_next();
        load(next, follows);
      }
      return ++done == chunks;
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
  }

 private:
  /// Packed codes are loaded before the products of the chunk before them, which needs three stages. On an
  /// H100, a wide tile's chunk then takes 612 cycles and not 650; a plain one takes 556.
  static constexpr bool loads_early =
      std::is_same_v<Formats, format_list<packed_format>> && !tile_choice::is_narrow(Tokens);
  using early_decoder = chunk_decoder<T, packed_format>;

  __device__ void start_products(float (&sums)[Tokens / 8][4], const chunk_operands& weights, int slot,
                                 bool adds) const {
    const std::uint64_t inputs = wgmma::describe_swizzled(block_.inputs(slot));
    wgmma::fence();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if constexpr (in_fp8<Formats>) {
        wgmma::multiply_fp8<Tokens>(sums, weights[step], inputs + (step * 2), adds || step > 0);
      } else {
        wgmma::multiply_add<T, Tokens, false>(sums, weights[step], inputs + (step * 2), 0, adds || step > 0);
      }
    }
    wgmma::commit();
  }

  [[nodiscard]] __device__ stored_chunk chunk() const {
    return {block_.codes(cursor_.slot) + own_codes_, block_.records(cursor_.slot) + own_record_};
  }

  /// Two chunks of FP8 codes are operands as they lie, like one of plain weights.
  __device__ void load(chunk_operands& weights, bool arrived) const {
    with_format<T>(std::conditional_t<in_fp8<Formats>, plain_weights, Formats>{}, access_.format,
                   [&](auto format) { unpack_chunk<T>(format, chunk(), access_, weights, arrived); });
    wgmma::pin(weights);
  }

  const linear_block<Tokens, Runs>& block_;
  const chunk_access& access_;
  int own_codes_;
  int own_record_;
  ring_cursor cursor_;
};

}  // namespace stagecraft::cuda_kernels

#endif
