#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "stagecraft/kernels/common/attention_calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/fp8_cache.cuh"
#include "stagecraft/kernels/cuda/head_transform.cuh"
#include "stagecraft/kernels/cuda/launch.cuh"

namespace stagecraft {
namespace cuda_kernels {

/// A warp's head of eight tokens. Lane `l` has token `l % 8`, and every fourth vector of eight elements from
/// `l / 8`, so that a store fills whole lines of the cache.
template <class T, int Slots>
class head_octet {
 public:
  static constexpr int warps = Slots < 4 ? 16 : 4;  ///< In a block.
  static constexpr int most_size = 64 * Slots;

  /// For each token and element, padded so that tokens start in different banks.
  struct turn_table {
    alignas(16) float cosines[8][most_size + 4];
    alignas(16) float sines[8][most_size + 4];
  };
  using staged_rows = uint4[8][(most_size / 8) + 1];

  __device__ head_octet(const T* source, int size) : size_(size) {
    each([&](uint4& values, int column) { values = *reinterpret_cast<const uint4*>(source + column); });
  }

  /// Calls `visit(values, column)` for each of this lane's vectors.
  __device__ void each(auto visit) {
#pragma unroll
    for (int i = 0; i < 2 * Slots; ++i) {
      if (const int column = (i * 32) + (lane_index() / 8 * 8); column < size_) visit(vectors_[i], column);
    }
  }

  __device__ void normalize(const T* weight, float weight_offset, float epsilon) {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * Slots; ++i) {
      const std::uint32_t words[] = {vectors_[i].x, vectors_[i].y, vectors_[i].z, vectors_[i].w};
#pragma unroll
      for (int word = 0; word < 4; ++word) sums[i % 2][word] = add_squares<T>(sums[i % 2][word], words[word]);
    }
    float totals[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      totals[word] = sums[0][word] + sums[1][word];
      totals[word] += __shfl_xor_sync(all_lanes, totals[word], 16);
      totals[word] += __shfl_xor_sync(all_lanes, totals[word], 8);
    }
    const float scale =
        head_scale((totals[0] + totals[2]) + (totals[1] + totals[3]), 1 / static_cast<float>(size_), epsilon);
    each([&](uint4& own, int column) {
      float values[8];
      float weights[8];
      unpack8<T>(own, values);
      load8(weight + column, weights);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = normed<T>(values[i], scale, weights[i] + weight_offset);
      own = pack8<T>(values);
    });
  }

  __device__ void rotate(const rotation& rotary, const turn_table& turns, staged_rows& staged) {
    const int token = lane_index() % 8;
    each([&](uint4& own, int column) { staged[token][column / 8] = own; });
    __syncwarp();
    const T* const row = reinterpret_cast<const T*>(staged[token]);
    const auto partner_of = [&](int column) {
      if (rotary.interleaved) return column ^ 1;
      return column < rotary.pairs ? column + rotary.pairs : column - rotary.pairs;
    };
    each([&](uint4& own, int column) {
      if (column >= 2 * rotary.pairs) return;
      float values[8];
      float partners[8];
      unpack8<T>(own, values);
      if (!rotary.interleaved && rotary.pairs % 8 == 0) {
        load8(row + partner_of(column), partners);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) partners[i] = row[partner_of(column + i)];
      }
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        const float4 cosine = *reinterpret_cast<const float4*>(&turns.cosines[token][column + i]);
        const float4 sine = *reinterpret_cast<const float4*>(&turns.sines[token][column + i]);
        const float cosines[] = {cosine.x, cosine.y, cosine.z, cosine.w};
        const float sines[] = {sine.x, sine.y, sine.z, sine.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (column + i + j < 2 * rotary.pairs)
            values[i + j] = turned(values[i + j], partners[i + j], cosines[j], sines[j]);
        }
      }
      own = pack8<T>(values);
    });
  }

  /// Puts the elements in the order of `gpu_layout::value_column`.
  __device__ void shuffle_values() {
    const bool second = lane_index() / 8 % 2 == 1;
#pragma unroll
    for (uint4& own : vectors_) {
      const std::uint32_t low = __shfl_xor_sync(all_lanes, second ? own.x : own.y, 8);
      const std::uint32_t high = __shfl_xor_sync(all_lanes, second ? own.z : own.w, 8);
      own = second ? uint4{low, high, own.y, own.w} : uint4{own.x, own.z, low, high};
    }
  }

 private:
  int size_;
  uint4 vectors_[2 * Slots] = {};
};

/// The grid is (runs of eight tokens, blocks that share their heads).
template <class T, int Slots, class Cached>
__global__ __launch_bounds__(head_octet<T, Slots>::warps* warp_size,
                             2) void heads_kernel(const __grid_constant__ heads_call call,
                                                  const __grid_constant__ batch_view batch) {
  using octet = head_octet<T, Slots>;
  __shared__ typename octet::turn_table turns;
  __shared__ typename octet::staged_rows staged[octet::warps];
  let_next_kernel_start();
  const int wanted_token = (static_cast<int>(blockIdx.x) * 8) + (lane_index() % 8);
  const int token = min(wanted_token, batch.tokens - 1);
  const int position = batch.positions[token];
  const int sequence = batch.sequence_of[token];
  const rotation& rotary = call.transform.rotary;
  const int size = call.shape.head_size;
  const std::int64_t run =
      call.cache.keys == nullptr
          ? 0
          : call.cache.offset(batch.pages_of(sequence), position / 8 * 8, 0) + (position % 8 * 8);
#pragma unroll 1
  for (int pair = thread_index() / 8; pair < rotary.pairs; pair += octet::warps * 4) {
    const auto [cosine, sine] =
        turn_of(rotary, pair, position, rotary.longest_short > 0 ? batch.planned_length(sequence) : 0);
    turns.cosines[lane_index() % 8][rotary.first_of(pair)] =
        turns.cosines[lane_index() % 8][rotary.second_of(pair)] = cosine;
    turns.sines[lane_index() % 8][rotary.first_of(pair)] = -sine;
    turns.sines[lane_index() % 8][rotary.second_of(pair)] = sine;
  }
  __syncthreads();
  wait_for_inputs();

  const int first_key = call.shape.heads;
  const int first_value = first_key + call.shape.kv_heads;
  const int warp = warp_index();
  const bool exists = token == wanted_token;
#pragma unroll 1
  for (int head = (static_cast<int>(blockIdx.y) * octet::warps) + warp;
       head < first_value + call.shape.kv_heads; head += static_cast<int>(gridDim.y) * octet::warps) {
    octet values(call.input.row<T>(token) + (head * size), size);
    const bool is_value = head >= first_value;
    if (!is_value) {
      const void* weight = head < first_key ? call.transform.query_norm : call.transform.key_norm;
      if (weight != nullptr)
        values.normalize(static_cast<const T*>(weight), call.transform.weight_offset, call.transform.epsilon);
      if (rotary.pairs > 0) values.rotate(rotary, turns, staged[warp]);
    }
    __syncwarp();  // The last token's spare lanes have read what its own may overwrite.
    if (exists && head * size < call.output.width) {
      T* const output = call.output.row<T>(token) + (head * size);
      values.each([&](const uint4& own, int column) { *reinterpret_cast<uint4*>(output + column) = own; });
    }
    if (call.cache.keys == nullptr || head < first_key) continue;
    if (is_value) values.shuffle_values();
    Cached* const cached =
        static_cast<Cached*>(is_value ? call.cache.values : call.cache.keys) + run +
        (std::int64_t{head - (is_value ? first_value : first_key)} * call.cache.page_tokens * size);
    if (exists)
      values.each([&](const uint4& own, int column) {
        store_vector<T>(cached + gpu_layout::key_index(0, column, 0), own);
      });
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
  if (call.output.width != call.shape.query_width())
    require_rows<T>("heads", call.output, call.shape.qkv_width());
  require_rows<T>("heads", call.output, call.shape.query_width());
  if (call.cache.keys != nullptr) require_cache_fits(call.cache, call.shape);
  if (batch.tokens == 0) return;
  const auto launch = [&]<int Slots>(std::integral_constant<int, Slots>) {
    constexpr int warps = head_octet<T, Slots>::warps;
    const int runs = ceil_div(batch.tokens, 8);
    const int shares =
        std::clamp(queue.processors() * 32 / warps / runs, 1, ceil_div(call.shape.qkv_width() / size, warps));
    queue.launch(call.cache.in_fp8 ? &heads_kernel<T, Slots, cached_fp8> : &heads_kernel<T, Slots, T>,
                 {dim3(runs, shares), warps * warp_size}, call, batch);
  };
  if (size <= 64) return launch(std::integral_constant<int, 1>{});
  size <= 128 ? launch(std::integral_constant<int, 2>{}) : launch(std::integral_constant<int, 4>{});
}

}  // namespace cuda_kernels

template <std::same_as<heads_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  const auto launch = for_type(call.input.type, []<class T>(T) { return &transform_heads<T>; });
  return [launch](const Call& bound, const step& on) { launch(bound, on.batch, *on.queue); };
}

}  // namespace stagecraft
