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

/// Normalises up to `Rows` rows. All eight warps take part, each with its own slice of the columns, and each
/// lane with one row. A slice is summed in 32 chains, of every 32nd vector, and those as `warp_sum` adds.
template <class T, int Rows>
class block_norm {
 public:
  /// Needs no input. `count` is the width of this warp's slice, and rows lie `stride` apart.
  __device__ block_norm(const norm_settings& settings, int width, int warp, int count, int rows, int stride)
      : settings_(settings),
        inverse_width_(1 / static_cast<float>(width)),
        warp_(warp),
        count_(count),
        has_row_(row() < rows),
        offset_(min(row(), rows - 1) * stride) {}

  /// All pointers are to this warp's slice, as its lanes have copied it. `output` may be `input`.
  __device__ void operator()(const T* input, const T* weight, const T* bias, T* output) const {
    __shared__ partial_sums partial[2];
    if constexpr (Rows > 1) __syncwarp();
    float mean = 0;
    if (settings_.centred)
      mean = average(input, partial[0], [](float sum, float value) { return sum + value; });
    const float scale =
        rsqrtf(average(input, partial[1],
                       [&](float sum, float value) { return fmaf(value - mean, value - mean, sum); }) +
               settings_.epsilon);
    if (!has_row_) return;

#pragma unroll together
    for (int column = first_column(); column < count_; column += row_lanes * 8) {
      float weights[8];
      float biases[8] = {};
      float values[8];
      load8(weight + column, weights);
      if (settings_.bias != nullptr) load8(bias + column, biases);
      load8(input + offset_ + column, values);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = fmaf((values[i] - mean) * scale, weights[i] + settings_.weight_offset, biases[i]);
      store8(output + offset_ + column, values);
    }
  }

 private:
  using partial_sums = float4[Rows][2];
  static_assert(gpu_layout::slices == 8);
  static constexpr int row_lanes = warp_size / Rows;
  static constexpr int together = (Rows + 1) / 2;  ///< Vectors that a lane loads before it needs the first.

  __device__ static int row() { return lane_index() / row_lanes; }
  __device__ static int first_column() { return lane_index() % row_lanes * 8; }

  __device__ float average(const T* input, partial_sums& partial, auto add) const {
    float chains[Rows] = {};
#pragma unroll 1
    for (int start = first_column(); start < count_; start += warp_size * 8) {
#pragma unroll
      for (int chain = 0; chain < Rows; ++chain) {
        const int column = start + (chain * row_lanes * 8);
        if (chain == together && column >= count_) break;
        float values[8];
        load8(input + offset_ + (column < count_ ? column : start), values);
        float sum = chains[chain];
#pragma unroll
        for (const float value : values) sum = add(sum, value);
        if (column < count_) chains[chain] = sum;
      }
    }
#pragma unroll
    for (int distance = Rows / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int chain = 0; chain < distance; ++chain) chains[chain] += chains[chain + distance];
    }
    const float sum = warp_sum<row_lanes>(chains[0]);
    if (first_column() == 0) reinterpret_cast<float*>(partial[row()])[warp_] = sum;
    __syncthreads();
    const float4 a = partial[row()][0];
    const float4 b = partial[row()][1];
    return __fmul_rn(((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w)), inverse_width_);
  }

  const norm_settings& settings_;
  float inverse_width_;
  int warp_;
  int count_;
  bool has_row_;
  int offset_;  ///< A lane without a row sums the last.
};

/// The shared memory of `stage_rows`.
inline int staged_bytes(const tensor& input, const norm_settings& norm, int rows) {
  return (rows + (norm.enabled ? 1 : 0) + (norm.bias != nullptr ? 1 : 0)) * input.width * 2;
}

/// A block waits for its rows of `input`, and copies them to the start of its shared memory. If there is a
/// norm, it writes the normed rows to `normed`, which may be that memory.
template <class T, int Rows>
__device__ void stage_rows(const tensor& input, const norm_settings& norm, int rows, T* normed) {
  const int warp = warp_index();
  const int width = input.width;
  const column_slice slice(width, warp);
  const int row = static_cast<int>(blockIdx.x) * Rows;
  const block_norm<T, Rows> normalize(norm, width, warp, slice.count, min(Rows, rows - row), width);
  // The weight and the bias are staged too, so that all loads are in flight at once.
  T* const staged = reinterpret_cast<T*>(dynamic_shared()) + slice.first;
  const auto stage = [&](int index, const void* source) {
#pragma unroll 1
    for (int column = lane_index() * 8; column < slice.count; column += warp_size * 8)
      copy_async(staged + (index * width) + column, static_cast<const T*>(source) + slice.first + column);
  };
  if (norm.enabled) stage(Rows, norm.weight);
  if (norm.bias != nullptr) stage(Rows + 1, norm.bias);
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < Rows; ++i) {
    if (row + i < rows) stage(i, input.row<T>(row + i));
  }
  finish_copies();
  if (norm.enabled)
    normalize(staged, staged + (Rows * width), staged + ((Rows + 1) * width), normed + slice.first);
}

template <class T, int Rows>
__global__ __launch_bounds__(slice_threads) void norm_kernel(const __grid_constant__ norm_call call,
                                                             int rows) {
  let_next_kernel_start();
  stage_rows<T, Rows>(call.input, call.norm, rows, call.output.row<T>(static_cast<int>(blockIdx.x) * Rows));
}

/// Rows that would not all be resident at once go four to a block.
template <class T>
void launch_norm(const norm_call& given, const step& on) {
  norm_call call = given;
  call.norm.enabled = true;
  const int rows = on.batch.rows_of(call.input);
  const auto bytes = [&](int together) { return staged_bytes(call.input, call.norm, together); };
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
