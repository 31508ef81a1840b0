#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/warp.cuh"

namespace stagecraft {
namespace cuda_kernels {

inline constexpr int slice_threads = gpu_layout::slices * warp_size;

/// The columns of a row that one of a block's eight warps works on.
struct column_slice {
  int first;
  int count;

  __device__ column_slice(int columns, int warp) {
    const int longest = gpu_layout::slice_chunks_of(columns) * gpu_layout::chunk_columns;
    first = min(warp * longest, columns);
    count = min(longest, columns - first);
  }
};

/// Normalises up to `Rows` rows. All eight warps take part, each with its own slice of the columns.
template <class T, int Rows>
class block_norm {
 public:
  /// Needs no input. `count` is the width of this warp's slice, and rows lie `stride` apart.
  __device__ block_norm(const norm_settings& settings, int width, int warp, int count, int rows, int stride)
      : settings_(settings),
        inverse_width_(1 / static_cast<float>(width)),
        warp_(warp),
        count_(count),
        rows_(rows),
        stride_(stride) {}

  /// All pointers are to this warp's slice. `output` may be `input`.
  __device__ void operator()(const T* input, const T* weight, const T* bias, T* output) const {
    __shared__ partial_sums partial[2];
    float mean[Rows] = {};
    float scale[Rows];
    if (settings_.centred)
      average(input, partial[0], mean, [](int, float sum, float value) { return sum + value; });
    average(input, partial[1], scale,
            [&](int row, float sum, float value) { return fmaf(value - mean[row], value - mean[row], sum); });
#pragma unroll
    for (float& value : scale) value = rsqrtf(value + settings_.epsilon);

#pragma unroll 1
    for (int column = lane_index() * 8; column < count_; column += warp_size * 8) {
      float weights[8];
      float biases[8] = {};
      load8(weight + column, weights);
#pragma unroll
      for (float& value : weights) value += settings_.weight_offset;
      if (settings_.bias != nullptr) load8(bias + column, biases);
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        float values[8];
        load8(input + offset_of(row) + column, values);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i] = fmaf((values[i] - mean[row]) * scale[row], weights[i], biases[i]);
        if (row < rows_) store8(output + offset_of(row) + column, values);
      }
    }
  }

 private:
  using partial_sums = float4[Rows][2];
  static_assert(gpu_layout::slices == 8);

  /// Rows past the last repeat it, which keeps the loops free of branches.
  [[nodiscard]] __device__ int offset_of(int row) const { return min(row, rows_ - 1) * stride_; }

  __device__ void average(const T* input, partial_sums& partial, float (&result)[Rows], auto add) const {
    float sums[Rows] = {};
#pragma unroll 1
    for (int column = lane_index() * 8; column < count_; column += warp_size * 8) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        float values[8];
        load8(input + offset_of(row) + column, values);
#pragma unroll
        for (const float value : values) sums[row] = add(row, sums[row], value);
      }
    }
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const float sum = warp_sum(sums[row]);
      if (lane_index() == 0) reinterpret_cast<float*>(partial[row])[warp_] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      const float4 a = partial[row][0];
      const float4 b = partial[row][1];
      result[row] = __fmul_rn(((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w)), inverse_width_);
    }
  }

  const norm_settings& settings_;
  float inverse_width_;
  int warp_;
  int count_;
  int rows_;
  int stride_;
};

template <class T, int Rows>
__global__ __launch_bounds__(slice_threads) void norm_kernel(const __grid_constant__ norm_call call,
                                                             int rows) {
  let_next_kernel_start();
  const int warp = warp_index();
  const int width = call.input.width;
  const column_slice slice(width, warp);
  const int row = static_cast<int>(blockIdx.x) * Rows;
  const block_norm<T, Rows> normalize(call.norm, width, warp, slice.count, min(Rows, rows - row), width);
  // The weight, the bias and the rows are staged, so that all their loads are in flight at once.
  T* const staged = reinterpret_cast<T*>(dynamic_shared()) + slice.first;
  const auto stage = [&](int index, const void* source) {
#pragma unroll 1
    for (int column = lane_index() * 8; column < slice.count; column += warp_size * 8)
      copy_async(staged + (index * width) + column, static_cast<const T*>(source) + slice.first + column);
  };
  stage(Rows, call.norm.weight);
  if (call.norm.bias != nullptr) stage(Rows + 1, call.norm.bias);
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    if (row + i < rows) stage(i, call.input.row<T>(row + i));
  }
  finish_copies();
  normalize(staged, staged + (Rows * width), staged + ((Rows + 1) * width),
            call.output.row<T>(row) + slice.first);
}

/// Rows that would not all be resident at once go four to a block.
template <class T>
void launch_norm(const norm_call& call, const step& on) {
  const int rows = on.batch.rows_of(call.input);
  const auto bytes = [&](int together) {
    return (together + (call.norm.bias != nullptr ? 2 : 1)) * call.input.width * 2;
  };
  const int room = on.queue->shared_bytes() - 1024;
  require(bytes(1) <= room, "norm: a row of {} does not fit in shared memory", call.input.width);
  const int together = rows > 4 * on.queue->processors() && 2 * bytes(4) <= room ? 4 : 1;
  on.queue->launch(together == 4 ? &norm_kernel<T, 4> : &norm_kernel<T, 1>,
                   {dim3(ceil_div(rows, together)), slice_threads, bytes(together)}, call, rows);
}

inline void require_whole_vectors(std::string_view op, const tensor& values) {
  require(values.width % 8 == 0, "{}: the input width is {}; the cuda back end needs a multiple of 8", op,
          values.width);
}

}  // namespace cuda_kernels

template <std::same_as<norm_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  require_whole_vectors("norm", call.input);
  return for_type(call.input.type, []<class T>(T) { return &launch_norm<T>; });
}

}  // namespace stagecraft
