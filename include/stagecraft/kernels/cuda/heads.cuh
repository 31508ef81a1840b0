#pragma once

#include <concepts>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/warp.cuh"

namespace stagecraft {
namespace cuda_kernels {

/// One head across a warp. Each lane holds the two elements that rotate together.
template <class T, int HeadSize>
struct warp_head {
  static_assert(HeadSize % (2 * warp_size) == 0);
  static constexpr int pairs = HeadSize / 2 / warp_size;
  T low[pairs];
  T high[pairs];

  __device__ void load(const void* source) {
#pragma unroll
    for (int i = 0; i < pairs; ++i) {
      low[i] = static_cast<const T*>(source)[(i * warp_size) + lane_index()];
      high[i] = static_cast<const T*>(source)[(HeadSize / 2) + (i * warp_size) + lane_index()];
    }
  }
  __device__ void store(T* target) const {
#pragma unroll
    for (int i = 0; i < pairs; ++i) {
      target[(i * warp_size) + lane_index()] = low[i];
      target[(HeadSize / 2) + (i * warp_size) + lane_index()] = high[i];
    }
  }
};

/// A `head_transform` at one position. Making it needs no input.
template <class T, int HeadSize>
class warp_transform {
 public:
  using head = warp_head<T, HeadSize>;

  __device__ warp_transform(const head_transform& settings, int position)
      : norms_(settings.query_norm != nullptr),
        rotates_(settings.frequencies != nullptr),
        epsilon_(settings.epsilon) {
    if (norms_) {
      query_weight_.load(settings.query_norm);
      key_weight_.load(settings.key_norm);
    }
    if (!rotates_) return;
#pragma unroll
    for (int i = 0; i < head::pairs; ++i) {
      sincosf(__fmul_rn(static_cast<float>(position), settings.frequencies[(i * warp_size) + lane_index()]),
              &sine_[i], &cosine_[i]);
    }
  }

  __device__ void apply(head& values, bool is_query) const {
    if (norms_) normalize(values, is_query);
    if (!rotates_) return;
#pragma unroll
    for (int i = 0; i < head::pairs; ++i) {
      const float x = values.low[i];
      const float y = values.high[i];
      values.low[i] = fmaf(x, cosine_[i], -__fmul_rn(y, sine_[i]));
      values.high[i] = fmaf(y, cosine_[i], __fmul_rn(x, sine_[i]));
    }
  }

 private:
  __device__ void normalize(head& values, bool is_query) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < head::pairs; ++i)
      sum = fmaf(values.low[i], values.low[i], fmaf(values.high[i], values.high[i], sum));
    const float scale = rsqrtf(fmaf(warp_sum(sum), 1.0F / HeadSize, epsilon_));
    const auto scaled = [&](float value, float query_weight, float key_weight) {
      return value * scale * (is_query ? query_weight : key_weight);
    };
#pragma unroll
    for (int i = 0; i < head::pairs; ++i) {
      values.low[i] = scaled(values.low[i], query_weight_.low[i], key_weight_.low[i]);
      values.high[i] = scaled(values.high[i], query_weight_.high[i], key_weight_.high[i]);
    }
  }

  bool norms_;
  bool rotates_;
  float epsilon_;
  head query_weight_{};
  head key_weight_{};
  float sine_[head::pairs] = {};
  float cosine_[head::pairs] = {};
};

inline constexpr int heads_warps = 4;

/// A block for each token.
template <class T, int HeadSize>
__global__ __launch_bounds__(heads_warps* warp_size) void heads_kernel(
    const __grid_constant__ heads_call call, const __grid_constant__ batch_view batch) {
  let_next_kernel_start();
  const int token = static_cast<int>(blockIdx.x);
  const int position = batch.positions[token];
  const warp_transform<T, HeadSize> transform(call.transform, position);
  const int first_key = call.shape.heads;
  const int first_value = first_key + call.shape.kv_heads;
  const int heads = first_value + call.shape.kv_heads;
  const bool appends = call.cache.keys != nullptr;
  const std::int64_t slot =
      appends ? call.cache.offset(batch.pages_of(batch.sequence_of[token]), position, 0) : 0;
  wait_for_inputs();

  constexpr int together = 4;  // Heads whose loads are in flight at once.
  for (int first = warp_index() * together; first < heads; first += heads_warps * together) {
    warp_head<T, HeadSize> values[together];
#pragma unroll
    for (int i = 0; i < together; ++i)
      values[i].load(call.input.row<T>(token) + (min(first + i, heads - 1) * HeadSize));
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const int head = first + i;
      if (head >= heads) break;
      if (head < first_value) transform.apply(values[i], head < first_key);
      values[i].store(call.output.row<T>(token) + (head * HeadSize));
      if (!appends || head < first_key) continue;
      const int kv_head = head - (head < first_value ? first_key : first_value);
      values[i].store(static_cast<T*>(head < first_value ? call.cache.keys : call.cache.values) + slot +
                      (kv_head * call.cache.page_tokens * HeadSize));
    }
  }
}

}  // namespace cuda_kernels

template <std::same_as<heads_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  const auto kernel = for_heads(call.input.type, call.shape.head_size,
                                []<class T, class Size>(T, Size) { return &heads_kernel<T, Size::value>; });
  return [kernel](const Call& bound, const step& on) {
    on.queue->launch(kernel, {dim3(on.batch.tokens), heads_warps * warp_size}, bound, on.batch);
  };
}

}  // namespace stagecraft
