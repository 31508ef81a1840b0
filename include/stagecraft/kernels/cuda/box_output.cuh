#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/linear_tiling.hpp"
#include "stagecraft/kernels/cuda/tensor_map.cuh"
#include "stagecraft/kernels/cuda/tile_output.cuh"

/// The usual tails of a linear, finished in registers. The copy engine brings the residual and takes the
/// result away, so the tensor cores wait for neither.
namespace stagecraft::cuda_kernels {

template <class Tail>
tail_kind kind_of(const linear_call<Tail>& call) {
  if constexpr (std::same_as<Tail, epilogue<>>) {
    const epilogue<>& tail = call.tail;
    const bool wide = call.output.type == element_type::f32;
    if (tail.unary.kind != activation::identity || call.output.width % (wide ? 4 : 8) != 0)
      return tail_kind::other;
    if (!tail.paired && !wide) return tail_kind::residual;
    if (tail.residual.width > 0) return tail_kind::other;
    if (!tail.paired) return tail_kind::logits;
    if (!wide && tail.binary.function.kind == activation::silu) return tail_kind::silu_gate;
  }
  return tail_kind::other;
}

/// A warp group's part of `values` is one box, or two for logits.
inline CUtensorMap map_output(const tensor& values, const linear_tiling& tiling) {
  const bool wide = tiling.tail == tail_kind::logits;
  return map_boxes(
      {values.data, wide ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, tiling.tokens,
       values.width, std::int64_t{values.width} * (wide ? 4 : 2), tiling.owned_tokens,
       tiling.tail == tail_kind::residual ? 64 : 32,
       tiling.tail == tail_kind::silu_gate ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B});
}

#if __CUDA_ARCH__ >= 900

/// Ends a phase of `ready`, once the residual is staged if there is one.
__device__ inline void fetch_residual(const CUtensorMap* residual, const linear_tiling& tiling,
                                      const tile_site& site, phase_barrier ready) {
  if (residual == nullptr) return ready.arrive();
  ready.arrive_expecting(tiling.owned_tokens * 128);
  copy_box(site.staging, *residual, site.first_token, site.first_tile * gpu_layout::tile_rows, ready);
}

__device__ inline void send_result(const CUtensorMap& output, const linear_tiling& tiling,
                                   const tile_site& site) {
  const int column = site.first_tile * (tiling.tail == tail_kind::silu_gate ? 8 : 16);
  store_box(site.staging, output, site.first_token, column);
  if (tiling.tail == tail_kind::logits)
    store_box(site.staging + (tiling.owned_tokens * 128), output, site.first_token, column + 32);
}

template <class T, int Tokens, class Tail>
class box_output {
 public:
  using sums_type = float[Tokens / 8][4];

  __device__ box_output(const linear_call<Tail>& call, const linear_tiling& tiling, const tile_site& site)
      : call_(call), tiling_(tiling), site_(site) {}

  /// Once the residual has arrived. The copy engine may then read what this warp wrote.
  __device__ void stage(const sums_type& sums) const {
    const float2 bias = fragment_bias<T>(call_, site_.first_tile);
    if (tiling_.tail == tail_kind::residual) {
      stage_added(sums, bias);
    } else if (tiling_.tail == tail_kind::silu_gate) {
      stage_gated(sums, bias);
    } else {
      stage_logits(sums, bias);
    }
    publish_to_async();
    __syncwarp();
  }

 private:
  [[nodiscard]] __device__ bool owns(int group) const {
    return !tile_choice::is_narrow(Tokens) || group * 8 < tiling_.owned_tokens;
  }

  __device__ void stage_added(const sums_type& sums, float2 bias) const {
    std::byte* const rows = site_.staging + matrix_row_offset();
#pragma unroll
    for (int group = 0; group < Tokens / 8; group += 2) {
      if (!owns(group)) break;
      uint4 values = rounded_fragments<T>(sums[group], sums[group + 1], bias);
      if (call_.tail.residual.width > 0) {
        const uint4 added = load_matrices<true>(rows + (group * 8 * 128));
        values = {add(values.x, added.x), add(values.y, added.y), add(values.z, added.z),
                  add(values.w, added.w)};
      }
      store_transposed(rows + (group * 8 * 128), values);
    }
  }

  /// One rounding gives what a sum in fp32 and then a store would.
  __device__ static std::uint32_t add(std::uint32_t a, std::uint32_t b) {
    if constexpr (is_bf16<T>) {
      asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
  }

  /// Rows of 64 bytes, in which a warp has 16.
  __device__ void stage_gated(const sums_type& sums, float2 bias) const {
    const int lane = lane_index();
    std::byte* const rows =
        site_.staging + (lane * 64) + (((warp_group::member() / warp_size) ^ (lane / 2 % 4)) * 16);
    const auto gate = [&](int group) {
      const float (&own)[4] = sums[group];
      const float2 gates = unpack<T>(pack<T>(own[0] + bias.x, own[1] + bias.x));
      const float2 ups = unpack<T>(pack<T>(own[2] + bias.y, own[3] + bias.y));
      constexpr gated<> silu{{activation::silu}};
      return pack<T>(silu(gates.x, ups.x), silu(gates.y, ups.y));
    };
#pragma unroll
    for (int group = 0; group < Tokens / 8; group += 4) {
      if (!owns(group)) break;
      store_transposed(rows + (group * 8 * 64),
                       {gate(group), gate(group + 1), gate(group + 2), gate(group + 3)});
    }
  }

  __device__ void stage_logits(const sums_type& sums, float2 bias) const {
    const int warp = warp_group::member() / warp_size;
    const int lane = lane_index();
    std::byte* const box = site_.staging + (warp / 2 * tiling_.owned_tokens * 128) + (lane / 4 % 4 * 4);
#pragma unroll
    for (int group = 0; group < Tokens / 8; ++group) {
      if (!owns(group)) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset =
            swizzled_offset((lane % 4 * 2) + (i % 2), (warp % 2 * 4) + (i / 2 * 2) + (lane / 16));
        *reinterpret_cast<float*>(box + offset + (group * 8 * 128)) =
            sums[group][i] + (i < 2 ? bias.x : bias.y);
      }
    }
  }

  const linear_call<Tail>& call_;
  const linear_tiling& tiling_;
  tile_site site_;
};

#endif

}  // namespace stagecraft::cuda_kernels
