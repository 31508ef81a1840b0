#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "stagecraft/kernels/cuda/norm.cuh"
#include "stagecraft/kernels/cuda/unpack.cuh"

/// What Hopper's FP8 tensor cores need to multiply `fp8_format` weights as they lie: inputs in FP8 too, with
/// a scale for each token.
namespace stagecraft::cuda_kernels {

/// In place of a list of formats.
struct fp8_products : format_list<fp8_format> {};

template <class Formats>
inline constexpr bool in_fp8 = std::is_same_v<Formats, fp8_products>;

/// A byte for each element, and after all rows a float for each. As a tensor, it has two bytes to an element.
struct fp8_rows {
  tensor pairs;
  int rows;

  [[nodiscard]] __device__ float* scales() const {
    return reinterpret_cast<float*>(pairs.row<std::uint16_t>(rows));
  }
};

/// A block takes a row, and norms it first if it should. Each 16 columns are put in the order in which a
/// weight's words hold theirs.
template <class T>
__global__ __launch_bounds__(slice_threads) void round_to_fp8_kernel(
    [[maybe_unused]] const __grid_constant__ tensor input,
    [[maybe_unused]] const __grid_constant__ norm_settings norm,
    [[maybe_unused]] const __grid_constant__ fp8_rows output) {
#if __CUDA_ARCH__ >= 900
  __shared__ unsigned warp_largest[gpu_layout::slices];
  let_next_kernel_start();
  const auto row = static_cast<int>(blockIdx.x);
  const int warp = warp_index();
  const column_slice slice(input.width, warp);
  const int end = slice.first + slice.count;
  T* const staged = reinterpret_cast<T*>(dynamic_shared());
  stage_rows<T, 1>(input, norm, output.rows, staged);

  // Magnitudes are ordered as their bits are.
  unsigned pair = 0;
  for (int column = slice.first + (lane_index() * 8); column < end; column += warp_size * 8) {
    const uint4 bits = *reinterpret_cast<const uint4*>(staged + column);
    for (const unsigned word : {bits.x, bits.y, bits.z, bits.w}) pair = __vmaxu2(pair, word & 0x7fff7fffU);
  }
  const unsigned own = __reduce_max_sync(all_lanes, max(pair & 0xffffU, pair >> 16U));
  if (lane_index() == 0) warp_largest[warp] = own;
  __syncthreads();
  const float largest =
      unpack<T>(__reduce_max_sync(all_lanes, warp_largest[lane_index() % gpu_layout::slices])).x;
  const float scale = fmaxf(largest, 0x1p-100F) / fp8_format::largest;
  const float factor = 1 / scale;
  if (thread_index() == 0) output.scales()[row] = scale;
  for (int column = thread_index() * 16; column < input.width; column += slice_threads * 16) {
    float low[8];
    float high[8];
    load8(staged + column, low);
    load8(staged + column + 8, high);
    const auto two = [&](int i) { return nearest_two(low[i] * factor, high[i] * factor); };
    const auto word = [&](int i) { return two(2 * i) | (two((2 * i) + 1) << 16U); };
    *reinterpret_cast<uint4*>(output.pairs.row<std::uint16_t>(row) + (column / 2)) = {word(0), word(1),
                                                                                      word(2), word(3)};
  }
#endif
}

/// Returns the `pairs` of `fp8_rows` in `scratch`.
template <class T>
tensor round_to_fp8(const tensor& input, const norm_settings& norm, int rows, void* scratch,
                    launcher& queue) {
  const tensor pairs{scratch, input.width / 2, input.type, input.rows};
  queue.launch(&round_to_fp8_kernel<T>, {dim3(rows), slice_threads, staged_bytes(input, norm, 1)}, input,
               norm, fp8_rows{pairs, rows});
  return pairs;
}

/// The scales of a lane's two rows of a chunk.
template <class T>
__device__ float2 row_scales(const std::byte* record, const chunk_access& access) {
  const auto* const planes = reinterpret_cast<const std::uint32_t*>(record) + (lane_index() / 4);
  const float2 rounded = unpack<T>(planes[0]);
  const float2 lost = unpack<T>(access.has_second ? planes[8] : 0);
  constexpr float undo = 1 / levels<T, fp8_format>::factor;
  return {(rounded.x + lost.x) * undo, (rounded.y + lost.y) * undo};
}

template <int Groups>
__device__ void scale_by_row(float (&sums)[Groups][4], float2 scales) {
#pragma unroll
  for (int i = 0; i < Groups * 4; ++i)
    sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], i % 4 < 2 ? scales.x : scales.y);
}

/// Multiplies a lane's sums, for the tokens from `first` on, by those tokens' scales.
template <int Groups>
__device__ void scale_by_token(float (&sums)[Groups][4], const fp8_rows& input, int first) {
  const auto* const pairs = reinterpret_cast<const float2*>(input.scales());
#pragma unroll
  for (int group = 0; group < Groups; ++group) {
    const float2 scales = pairs[min((first / 2) + (group * 4) + (lane_index() % 4), (input.rows - 1) / 2)];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[group][i] = __fmul_rn(sums[group][i], i % 2 == 0 ? scales.x : scales.y);
  }
}

}  // namespace stagecraft::cuda_kernels
