#pragma once

#include <concepts>
#include <cstdint>
#include <numbers>
#include <string_view>

#include "stagecraft/kernels/common/attention_calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/warp.cuh"

namespace stagecraft {
namespace cuda_kernels {

/// One warp applies a `head_transform` at one position, to heads of up to 64 * `Slots` elements. In each slot
/// a lane has two elements that turn together. Making it needs no input.
template <class T, int Slots>
class warp_transform {
 public:
  struct head {
    float2 pairs[Slots];
    std::uint32_t in_order[Slots];  ///< For the norm, whose sum must not depend on the rotation.
  };

  __device__ warp_transform(const head_transform& settings, int head_size, int position, int planned_length)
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
      if (pair >= rotary.pairs) continue;
      // The angle is rounded as transformers rounds it, and then brought into one turn without further loss.
      const double turns = __fmul_rn(static_cast<float>(position), rotary.frequency(pair, planned_length)) *
                           (std::numbers::inv_pi / 2);
      float2& turn = turn_[slot];
      sincospif(static_cast<float>(2 * (turns - rint(turns))), &turn.y, &turn.x);
      turn = {turn.x * rotary.multiplier, turn.y * rotary.multiplier};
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
      values.pairs[slot] = {fmaf(x, cosine, -__fmul_rn(y, sine)), fmaf(y, cosine, __fmul_rn(x, sine))};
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
    for (const std::uint32_t bits : values.in_order) {
      const float2 pair = unpack<T>(bits);
      sum = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, sum));
    }
    const float scale = rsqrtf(fmaf(warp_sum(sum), inverse_size_, settings_.epsilon));
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      const float2 weight = is_query ? query_weight_[slot] : key_weight_[slot];
      float2& pair = values.pairs[slot];
      pair = {round_to<T>(pair.x * scale * weight.x), round_to<T>(pair.y * scale * weight.y)};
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

inline constexpr int heads_warps = 4;

/// A block for each token.
template <class T, int Slots>
__global__ __launch_bounds__(heads_warps* warp_size) void heads_kernel(
    const __grid_constant__ heads_call call, const __grid_constant__ batch_view batch) {
  using transform_type = warp_transform<T, Slots>;
  let_next_kernel_start();
  const int token = static_cast<int>(blockIdx.x);
  const int position = batch.positions[token];
  const int sequence = batch.sequence_of[token];
  const int size = call.shape.head_size;
  const transform_type transform(call.transform, size, position, batch.planned_length(sequence));
  const int first_key = call.shape.heads;
  const int first_value = first_key + call.shape.kv_heads;
  const int heads = first_value + call.shape.kv_heads;
  const bool appends = call.cache.keys != nullptr;
  const std::int64_t run = appends ? call.cache.offset(batch.pages_of(sequence), position / 8 * 8, 0) : 0;
  wait_for_inputs();

  constexpr int together = Slots < 4 ? 4 : 2;  // Heads whose loads are in flight at once.
#pragma unroll 1
  for (int first = warp_index() * together; first < heads; first += heads_warps * together) {
    typename transform_type::head values[together];
#pragma unroll
    for (int i = 0; i < together; ++i)
      values[i] = transform.load(call.input.row<T>(token) + (min(first + i, heads - 1) * size));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const int head = first + i;
      if (head >= heads) break;
      const bool is_value = head >= first_value;
      if (!is_value) transform.apply(values[i], head < first_key);
      transform.store(values[i], call.output.row<T>(token) + (head * size),
                      [](int column) { return column; });
      if (!appends || head < first_key) continue;
      const std::int64_t kv_head = head - (is_value ? first_value : first_key);
      T* const pool = static_cast<T*>(is_value ? call.cache.values : call.cache.keys);
      transform.store_cached(values[i], pool + run + (kv_head * call.cache.page_tokens * size), position % 8,
                             is_value);
    }
  }
}

/// Throws unless the kernels can use the cache for these heads.
inline void require_cache_fits(const kv_cache_view& cache, const head_shape& shape) {
  require(cache.page_tokens > 0 && cache.page_tokens % 16 == 0,
          "attention: a page has {} tokens; the cuda back end needs a multiple of 16", cache.page_tokens);
  require(cache.kv_heads == shape.kv_heads && cache.head_size == shape.head_size,
          "attention: the cache has {} heads of {}; the call has {} of {}", cache.kv_heads, cache.head_size,
          shape.kv_heads, shape.head_size);
}

inline void require_transform_fits(const head_transform& transform, const head_shape& shape) {
  require((transform.query_norm == nullptr) == (transform.key_norm == nullptr),
          "heads: queries and keys need a norm each, or neither");
  require(2 * transform.rotary.pairs <= shape.head_size, "rotary: {} elements turn, but head_dim is {}",
          2 * transform.rotary.pairs, shape.head_size);
}

template <class T>
void require_rows(std::string_view op, const tensor& values, int width) {
  require(values.type == (is_bf16<T> ? element_type::bf16 : element_type::f16),
          "{}: a tensor is {}, which is not this kernel's type", op, name_of(values.type));
  require(values.width >= width && values.width % 8 == 0 &&
              reinterpret_cast<std::uintptr_t>(values.data) % 16 == 0,
          "{}: a tensor's width is {}; its rows need {} elements, and to be aligned to 16 bytes", op,
          values.width, width);
}

/// Norms and rotates a batch's queries and keys, and appends its keys and values to the cache.
template <class T>
void transform_heads(const heads_call& call, const batch_view& batch, launcher& queue) {
  const int size = call.shape.head_size;
  require(size > 0 && size % 16 == 0 && size <= 256,
          "heads: head_dim is {}; the cuda back end needs a multiple of 16 up to 256", size);
  require_transform_fits(call.transform, call.shape);
  require_rows<T>("heads", call.input, call.shape.qkv_width());
  require_rows<T>("heads", call.output, call.shape.qkv_width());
  if (call.cache.keys != nullptr) require_cache_fits(call.cache, call.shape);
  if (batch.tokens == 0) return;
  queue.launch(size <= 64 ? &heads_kernel<T, 1> : (size <= 128 ? &heads_kernel<T, 2> : &heads_kernel<T, 4>),
               {dim3(batch.tokens), heads_warps * warp_size}, call, batch);
}

}  // namespace cuda_kernels

template <std::same_as<heads_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  const auto launch = for_type(call.input.type, []<class T>(T) { return &transform_heads<T>; });
  return [launch](const Call& bound, const step& on) { launch(bound, on.batch, *on.queue); };
}

}  // namespace stagecraft
