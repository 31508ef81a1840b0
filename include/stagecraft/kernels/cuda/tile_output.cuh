#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cuda/async.cuh"
#include "stagecraft/kernels/cuda/linear_output.cuh"
#include "stagecraft/kernels/cuda/warp.cuh"

/// Any tail of a linear for many tokens. The sums go through shared memory, so that neighbouring threads
/// finish neighbouring columns.
namespace stagecraft::cuda_kernels {

/// Four neighbouring warps, which multiply 64 rows of a weight together.
struct warp_group {
  static constexpr int warps = 4;
  static constexpr int threads = warps * warp_size;
  static constexpr int rows = warps * gpu_layout::tile_rows;

  __device__ static int member() { return thread_index() % threads; }
  __device__ static void sync() { sync_some(1 + (thread_index() / threads), threads); }
};

/// Where a warp group's sums belong.
struct tile_site {
  std::byte* staging;  ///< 128 bytes for each token of a tile, aligned to 1024.
  int first_tile;      ///< Of the weight.
  int first_token;
  int count;
};

/// Where the 16 bytes `part` of `token` lie among rows of 128 bytes, swizzled as wgmma expects.
__device__ inline int swizzled_offset(int token, int part) {
  return (token * 128) + ((part ^ (token % 8)) * 16);
}

#if __CUDA_ARCH__ >= 900

/// The biases of a thread's two rows.
template <class T, class Tail>
__device__ float2 fragment_bias(const linear_call<Tail>& call, int first_tile) {
  if (call.bias == nullptr) return {};
  const T* const bias = static_cast<const T*>(call.bias);
  const int width = call.output.width;
  const int column =
      ((first_tile + (warp_group::member() / warp_size)) * (call.tail.paired ? 8 : 16)) + (lane_index() / 4);
  if (column >= width) return {};
  return {bias[column], bias[call.tail.paired ? column + width : min(column + 8, width - 1)]};
}

/// A warp's sums for 16 tokens, as four matrices.
template <class T>
__device__ uint4 rounded_fragments(const float (&a)[4], const float (&b)[4], float2 bias) {
  return {pack<T>(a[0] + bias.x, a[1] + bias.x), pack<T>(a[2] + bias.y, a[3] + bias.y),
          pack<T>(b[0] + bias.x, b[1] + bias.x), pack<T>(b[2] + bias.y, b[3] + bias.y)};
}

/// Where this lane's row of those matrices is staged.
__device__ inline int matrix_row_offset() {
  const int lane = lane_index();
  return swizzled_offset((lane / 16 * 8) + (lane % 8),
                         (warp_group::member() / warp_size * 2) + (lane / 8 % 2));
}

/// A tail starts by rounding, so the sums can be staged in 16 bits. Then a thread finishes eight columns.
template <class T, int Groups, class Tail>
__device__ void store_vectors(const linear_call<Tail>& call, const float (&sums)[Groups][4],
                              const tile_site& site) {
  const float2 bias = fragment_bias<T>(call, site.first_tile);
  warp_group::sync();
#pragma unroll
  for (int group = 0; group < Groups; group += 2) {
    store_transposed(site.staging + matrix_row_offset() + (group * 8 * 128),
                     rounded_fragments<T>(sums[group], sums[group + 1], bias));
  }
  warp_group::sync();

  const bool paired = call.tail.paired;
  const int parts = paired ? 4 : 8;
  const int part = warp_group::member() % parts;
  const int column = (site.first_tile * parts * 2) + (part * 8);
  if (column >= call.output.width) return;
#pragma unroll 1
  for (int token = warp_group::member() / parts; token < site.count; token += warp_group::threads / parts) {
    const auto staged = [&](int index) {
      return reinterpret_cast<const T*>(site.staging + swizzled_offset(token, index));
    };
    finish_vector(call.tail, staged(paired ? 2 * part : part), staged(paired ? (2 * part) + 1 : part),
                  call.output, site.first_token + token, column);
  }
}

#endif

/// For any type and width: in fp32, half of the tokens at a time.
template <class T, int Groups, class Tail>
__device__ void store_elements(const linear_call<Tail>& call, const float (&sums)[Groups][4],
                               const tile_site& site) {
  constexpr int half = Groups * 4;
  const auto staged = [&](int token, int row) -> float& {
    return reinterpret_cast<float*>(site.staging)[(token * warp_group::rows) + (row ^ (token % 8 / 2 * 8))];
  };
  const int per_tile = output_column<T, Tail>::per_tile(call);
  const int columns = per_tile * warp_group::warps;
  const int column = warp_group::member() % columns;
  const int row = (column / per_tile * gpu_layout::tile_rows) + (column % per_tile);
  const int own_row = (warp_group::member() / warp_size * gpu_layout::tile_rows) + (lane_index() / 4);
  const output_column<T, Tail> output(call, (site.first_tile * per_tile) + column);
#pragma unroll 1
  for (int first = 0; first < site.count; first += half) {
    warp_group::sync();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* const own = &staged((lane_index() % 4 * 2) + (i % 2), own_row + (i / 2 * 8));
#pragma unroll
      for (int group = 0; group < Groups / 2; ++group)
        own[group * 8 * warp_group::rows] = first == 0 ? sums[group][i] : sums[group + (Groups / 2)][i];
    }
    warp_group::sync();
    const int end = output.exists(call) ? min(half, site.count - first) : 0;
#pragma unroll 2
    for (int token = warp_group::member() / columns; token < end; token += warp_group::threads / columns) {
      const int at = site.first_token + first + token;
      output.store(call, at, staged(token, row), staged(token, row ^ 8), output.residual(call, at));
    }
  }
}

template <class T, int Groups, class Tail>
__device__ void store_tile(const linear_call<Tail>& call, const float (&sums)[Groups][4],
                           const tile_site& site) {
#if __CUDA_ARCH__ >= 900
  if (has_vectors(call.output)) return store_vectors<T>(call, sums, site);
#endif
  store_elements<T>(call, sums, site);
}

}  // namespace stagecraft::cuda_kernels
