#pragma once

#include <cstdint>
#include <numbers>

#include "stagecraft/kernels/common/attention_calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/warp.cuh"

/// The arithmetic of a `head_transform`, which prefill and decode share so that they agree in bits.
namespace stagecraft::cuda_kernels {

/// The cosine and the sine. The angle is rounded as transformers rounds it, and then brought into one turn
/// without further loss.
__device__ inline float2 turn_of(const rotation& rotary, int pair, int position, int planned_length) {
  const double turns = __fmul_rn(static_cast<float>(position), rotary.frequency(pair, planned_length)) *
                       (std::numbers::inv_pi / 2);
  float2 turn;
  sincospif(static_cast<float>(2 * (turns - rint(turns))), &turn.y, &turn.x);
  return {turn.x * rotary.multiplier, turn.y * rotary.multiplier};
}

/// The first element of a pair takes the sine negated.
__device__ inline float turned(float value, float partner, float cosine, float sine) {
  return fmaf(value, cosine, __fmul_rn(partner, sine));
}

/// A head's squares are added in 32 chains, of every 32nd pair of elements, and those as `warp_sum` adds.
template <class T>
__device__ float add_squares(float sum, std::uint32_t bits) {
  const float2 pair = unpack<T>(bits);
  return fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, sum));
}

__device__ inline float head_scale(float squares, float inverse_size, float epsilon) {
  return rsqrtf(fmaf(squares, inverse_size, epsilon));
}

template <class T>
__device__ float normed(float value, float scale, float weight) {
  return round_to<T>(value * scale * weight);
}

/// One warp applies a `head_transform` at one position, to heads of up to 64 * `Slots` elements. In each slot
/// a lane has two elements that turn together. Making it needs no input but the `turn_of` each pair.
template <class T, int Slots>
class warp_transform {
 public:
  struct head {
    float2 pairs[Slots];
    std::uint32_t in_order[Slots];  ///< For the norm, whose sum must not depend on the rotation.
  };

  __device__ warp_transform(const head_transform& settings, int head_size, const float2* turns)
      : settings_(settings), head_size_(head_size), inverse_size_(1 / static_cast<float>(head_size)) {
    const rotation& rotary = settings.rotary;
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      const int pair = min((slot * warp_size) + lane_index(), (head_size / 2) - 1);
      columns_[slot] = {rotary.first_of(pair), rotary.second_of(pair)};
      if (norms()) {
        query_weight_[slot] = load_pair(static_cast<const T*>(settings.query_norm), slot);
        key_weight_[slot] = load_pair(static_cast<const T*>(settings.key_norm), slot);
      }
      if (pair < rotary.pairs) turn_[slot] = turns[pair];
    }
  }

  [[nodiscard]] __device__ head load(const T* source) const {
    head values{};
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      values.pairs[slot] = load_pair(source, slot);
      if (norms() && has(slot))
        values.in_order[slot] =
            reinterpret_cast<const std::uint32_t*>(source)[(slot * warp_size) + lane_index()];
    }
    return values;
  }

  __device__ void apply(head& values, bool is_query) const {
    if (norms()) normalize(values, is_query);
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      if ((slot * warp_size) + lane_index() >= settings_.rotary.pairs) continue;
      const auto [x, y] = values.pairs[slot];
      const auto [cosine, sine] = turn_[slot];
      values.pairs[slot] = {turned(x, y, cosine, -sine), turned(y, x, cosine, sine)};
    }
  }

  /// Stores column `c` at `target[index(c)]`.
  __device__ void store(const head& values, T* target, auto index) const {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      if (!has(slot)) continue;
      target[index(columns_[slot].x)] = values.pairs[slot].x;
      target[index(columns_[slot].y)] = values.pairs[slot].y;
    }
  }

  /// Stores a head as row `row` of a run in the cache's layout.
  __device__ void store_cached(const head& values, T* run, int row, bool is_value) const {
    store(values, run + gpu_layout::key_index(row, 0, head_size_), [&](unsigned column) {
      return gpu_layout::key_index(0, (is_value ? gpu_layout::value_column(column) : column) % 256, 0);
    });
  }

 private:
  [[nodiscard]] __device__ bool norms() const { return settings_.query_norm != nullptr; }
  [[nodiscard]] __device__ bool has(int slot) const {
    return 2 * ((slot * warp_size) + lane_index()) < head_size_;
  }
  [[nodiscard]] __device__ float2 load_pair(const T* source, int slot) const {
    return {source[columns_[slot].x], source[columns_[slot].y]};
  }

  __device__ void normalize(head& values, bool is_query) const {
    float sum = 0;
#pragma unroll
    for (const std::uint32_t bits : values.in_order) sum = add_squares<T>(sum, bits);
    const float scale = head_scale(warp_sum(sum), inverse_size_, settings_.epsilon);
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      const float2 weight = is_query ? query_weight_[slot] : key_weight_[slot];
      float2& pair = values.pairs[slot];
      pair = {normed<T>(pair.x, scale, weight.x + settings_.weight_offset),
              normed<T>(pair.y, scale, weight.y + settings_.weight_offset)};
    }
  }

  const head_transform& settings_;
  int head_size_;
  float inverse_size_;
  int2 columns_[Slots];
  float2 query_weight_[Slots] = {};
  float2 key_weight_[Slots] = {};
  float2 turn_[Slots] = {};  ///< The cosine and the sine.
};

}  // namespace stagecraft::cuda_kernels
