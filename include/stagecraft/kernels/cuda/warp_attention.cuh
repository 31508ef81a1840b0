#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <type_traits>

#include "stagecraft/kernels/cuda/async.cuh"
#include "stagecraft/kernels/cuda/heads.cuh"
#include "stagecraft/kernels/cuda/query_tile.cuh"

/// Decode of many sequences over a cache in FP8, on Hopper. A warp has one KV head of one sequence to itself,
/// and widens the bytes in its registers, so it waits for no other. It adds in the order of
/// `split_attention`: within one product, Hopper's sum depends neither on the order of the 16 terms nor on
/// which operand is first.
namespace stagecraft::cuda_kernels {

struct warp_attention_tuning {
  static constexpr int queries = 8;
  static constexpr int run_keys = 32;
  static constexpr int slots = 3;

  /// On an H100, with 8 KV heads of 128, 1024 x 192 keys take 157 us and not 245; 64 x 1024 would take 75 and
  /// not 64. A longer sequence would keep the batch waiting.
  static bool pays(const head_shape& shape, const batch_view& batch, int processors) {
    return batch.sequences * shape.kv_heads >= 6 * processors && batch.longest_context <= 4096;
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// A warp's ring of runs. For each tile it brings the keys' runs, and then the values'.
template <int HeadSize>
class run_stream {
  using tuning = warp_attention_tuning;

 public:
  static constexpr int run_bytes = tuning::run_keys * HeadSize;

  __device__ run_stream(const kv_cache_view& cache, const int* pages, const query_tile& tile,
                        std::uint64_t* barriers)
      : cache_(cache), pages_(pages), tile_(tile), barriers_(barriers), key_(tile.first_key) {
    if (lane_index() < tuning::slots) barriers_[lane_index()].init(1);
    publish_to_async();
    __syncwarp();
    wait_for_inputs();
#pragma unroll 1
    for (int slot = 0; slot < tuning::slots; ++slot) request(slot);
  }

  __device__ const std::byte* front() const {
    barriers_[cursor_.slot].wait(cursor_.phase);
    return dynamic_shared() + (cursor_.slot * run_bytes);
  }

  /// Every lane must have used what it loaded from the run.
  __device__ void pop() {
    __syncwarp();
    request(cursor_.slot);
    cursor_.advance(tuning::slots);
  }

 private:
  __device__ void request(int slot) {
    constexpr int key_tile = gpu_layout::key_tile(HeadSize);
    if (key_ >= tile_.end_key) return;
    const cached_fp8* const source = static_cast<const cached_fp8*>(values_ ? cache_.values : cache_.keys) +
                                     cache_.offset(pages_, key_, tile_.kv_head);
    if (is_elected()) {
      barriers_[slot].arrive_expecting(run_bytes);
      copy_bulk(dynamic_shared() + (slot * run_bytes), source, run_bytes, barriers_[slot],
                read_once_policy());
    }
    const int first = key_ & -key_tile;
    key_ += tuning::run_keys;
    if (key_ < min(first + key_tile, tile_.end_key)) return;
    values_ = !values_;
    if (values_) key_ = first;
  }

  const kv_cache_view& cache_;
  const int* pages_;
  const query_tile& tile_;
  barrier_array barriers_;
  ring_cursor cursor_;
  int key_;
  bool values_ = false;
};

/// The sums of eight queries, which here are the products' columns. A lane has the softmax of query `lane /
/// 4`, and some columns of the sums of two others.
template <class T, int HeadSize>
struct transposed_sums {
  static constexpr int products = HeadSize / 16;

  float sums[products][4] = {};
  row_weights weights;

  /// From what each lane has for the query of its softmax, that for the query of element `index` of its sums.
  __device__ static float of_query(float own, int index) {
    return __shfl_sync(all_lanes, own, ((lane_index() % 4 * 2) + (index % 2)) * 4);
  }

  __device__ void raise(float largest) {
    const float own = weights.raise(0, largest);
    const float scales[2] = {of_query(own, 0), of_query(own, 1)};
#pragma unroll
    for (int i = 0; i < products * 4; ++i) sums[i / 4][i % 4] *= scales[i % 2];
  }

  /// Adds 16 values. A lane's 16 bytes are eight columns of two keys.
  __device__ void add(const uint4& operand, const std::byte* values) {
#pragma unroll
    for (int span = 0; span < HeadSize / 64; ++span) {
      const uint4* const own = reinterpret_cast<const uint4*>(values) + (span * warp_size) + lane_index();
      const uint4 halves[2] = {own[0], own[HeadSize / 2]};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const auto column = [&](const uint4& keys, int odd) {
          const int byte = (odd * 2) + (pair % 2);
          return pair < 2 ? widen_two<T>(keys.x, keys.z, byte, 4 + byte)
                          : widen_two<T>(keys.y, keys.w, byte, 4 + byte);
        };
        multiply_add<T>(
            sums[(span * 4) + pair],
            {column(halves[0], 0), column(halves[0], 1), column(halves[1], 0), column(halves[1], 1)},
            operand.x, operand.z);
      }
    }
  }

  __device__ void merge(const transposed_sums& later) {
    const merge_scales own(weights.reference[0], later.weights.reference[0]);
    weights.total[0] = own(weights.total[0], row_sum(later.weights.total[0]));
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      merge_scales scales = own;
      scales.before = of_query(own.before, query);
      scales.segment = of_query(own.segment, query);
#pragma unroll
      for (int i = query; i < products * 4; i += 2)
        sums[i / 4][i % 4] = scales(sums[i / 4][i % 4], later.sums[i / 4][i % 4]);
    }
  }

  /// Undoes `gpu_layout::value_column`.
  __device__ void store(float own_scale, const query_tile& tile, const tensor& output) const {
#pragma unroll
    for (int query = 0; query < 2; ++query) {
      const float scale = of_query(own_scale, query);
      const int row = (lane_index() % 4 * 2) + query;
      T* const first =
          tile.address<T, HeadSize>(output, row) + (lane_index() / 8 * 16) + (lane_index() / 4 % 2 * 2);
#pragma unroll
      for (int i = 0; i < products; ++i) {
        if (row < tile.count)
          *reinterpret_cast<std::uint32_t*>(first + (i / 4 * 64) + (i % 4 * 4)) =
              pack<T>(sums[i][query] * scale, sums[i][query + 2] * scale);
      }
    }
  }
};

/// A lane has four neighbouring columns of each 16, of its query and of its keys.
template <class T, int HeadSize, int Groups>
__device__ void multiply_keys(float (&scores)[Groups][4], const uint2 (&query)[HeadSize / 16],
                              const std::byte* keys) {
  const std::byte* const own = keys + gpu_layout::key_index(lane_index() / 4, lane_index() % 4 * 4, HeadSize);
#pragma unroll
  for (int step = 0; step < HeadSize / 16; ++step) {
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(
          own + gpu_layout::key_index(group * 8, step * 16, HeadSize));
      multiply_add<T>(scores[group], {query[step].x, 0, query[step].y, 0}, widen_two<T>(word, 0, 0, 2),
                      widen_two<T>(word, 0, 1, 3));
    }
  }
}

#endif

/// Empty, and so without static shared memory, unless it is compiled for sm_90a. `output` may be `input`.
template <class T, int HeadSize, class Variant>
__global__
__launch_bounds__(warp_size, (std::is_same_v<Variant, causal> ? 12 : 8)) void warp_attention_kernel(
    [[maybe_unused]] const __grid_constant__ attention_call<Variant> call,
    [[maybe_unused]] const __grid_constant__ batch_view batch, [[maybe_unused]] float scale) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using tuning = warp_attention_tuning;
  using scores_type = score_tile<T, tuning::run_keys, Variant>;
  constexpr int key_tile = gpu_layout::key_tile(HeadSize);
  constexpr int runs = key_tile / tuning::run_keys;
  __shared__ std::uint64_t barriers[tuning::slots];
  let_next_kernel_start();
  const query_tile tile =
      query_tile::make(batch, call.shape, call.variant, key_tile, static_cast<int>(blockIdx.y),
                       static_cast<int>(blockIdx.x), 0, tuning::queries);
  if (tile.count <= 0) return wait_for_inputs();
  run_stream<HeadSize> stream(call.cache, batch.pages_of(tile.sequence), tile, barriers);
  const lane_queries queries = tile.of_lane(0);
  const float unit = scores_type::unit(scale);
  uint2 query[HeadSize / 16];
#pragma unroll
  for (int step = 0; step < HeadSize / 16; ++step)
    query[step] = reinterpret_cast<const uint2*>(
        tile.address<T, HeadSize>(call.input, lane_index() / 4))[(step * 4) + (lane_index() % 4)];

  using sums_type = transposed_sums<T, HeadSize>;
  __shared__ float totals[warp_size]
                         [(sizeof(sums_type) / sizeof(float)) + 1];  // No registers are left for it.
  sums_type& total = *new (totals[lane_index()]) sums_type;
  sums_type segment;
#pragma unroll 1
  for (int key = tile.first_key; key < tile.end_key; key += key_tile) {
    scores_type scores[runs] = {};
    float largest = minus_infinity;
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      const int first = key + (run * tuning::run_keys);
      if (first >= tile.end_key) break;
      multiply_keys<T, HeadSize>(scores[run].values, query, stream.front());
      scores[run].apply(call.variant, scale, queries, first);
      scores[run].mask(call.variant, queries, first);
      largest = fmaxf(largest, scores[run].largest(0, unit));
      stream.pop();
    }
    segment.raise(row_max(largest));
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      if (key + (run * tuning::run_keys) >= tile.end_key) break;
      scores[run].exponentiate(segment.weights.reference, unit);
      segment.weights.total[0] += scores[run].weight(0, 0);
      const std::byte* const values = stream.front();
      segment.add(scores[run].operand(0), values);
      segment.add(scores[run].operand(1), values + (16 * HeadSize));
      stream.pop();
    }
    if (key + key_tile < tile.end_key &&
        gpu_layout::segment_of(key + key_tile) == gpu_layout::segment_of(key))
      continue;
    total.merge(segment);
    segment = {};
  }
  total.store(final_scale(call.variant, queries.head[0], total.weights.reference[0], total.weights.total[0]),
              tile, call.output);
#endif
}

/// Whether the kernel takes the call, and was built for this GPU.
template <class T, int HeadSize, class Variant>
bool has_warp_attention(const attention_call<Variant>& call, launcher& queue) {
  using tuning = warp_attention_tuning;
  return call.shape.group() <= tuning::queries && call.cache.page_tokens % tuning::run_keys == 0 &&
         queue.attributes_of(&warp_attention_kernel<T, HeadSize, Variant>).sharedSizeBytes > 0;
}

/// Every sequence has one new token.
template <class T, int HeadSize, class Variant>
void launch_warp_attention(const attention_call<Variant>& call, const batch_view& batch, launcher& queue) {
  using tuning = warp_attention_tuning;
  queue.launch(
      &warp_attention_kernel<T, HeadSize, Variant>,
      {dim3(call.shape.kv_heads, batch.sequences), warp_size, tuning::slots * tuning::run_keys * HeadSize},
      call, batch, call.score_scale());
}

}  // namespace stagecraft::cuda_kernels
