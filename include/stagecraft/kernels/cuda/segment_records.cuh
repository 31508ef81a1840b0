#pragma once

#include <cstdint>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/softmax.cuh"

namespace stagecraft::cuda_kernels {

/// Counts `done` of `all` segments as written. True if they were the last; the counter is then zero again,
/// and the caller sees what the others wrote.
__device__ inline bool is_last_arrival(unsigned& counter, int done, int all) {
  int before = 0;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(&counter), "r"(done) : "memory");
  if (before + done == all) counter = 0;
  return before + done == all;
}

/// What the segments of one sequence leave in scratch memory, when several blocks share its keys.
template <int HeadSize>
struct segment_records {
  static constexpr int size = gpu_layout::record_floats(HeadSize);
  float* first;
  int heads;

  /// A warp finds the records of the decoding token `token`. They follow those of the tokens before it.
  __device__ static segment_records of(float* partials, int heads, const int* positions, int token) {
    int before = 0;
    for (int i = lane_index(); i < token; i += warp_size)
      before += (positions[i] / gpu_layout::shortest_segment) + 1;
    return {partials + (std::int64_t{__reduce_add_sync(all_lanes, before)} * heads * size), heads};
  }

  [[nodiscard]] __device__ float* at(int segment, int head) const {
    return first + (((static_cast<std::int64_t>(segment) * heads) + head) * size);
  }

  struct merged {
    float2 sums = {0, 0};
    float reference = minus_infinity;
    float total = 0;
  };

  /// A warp merges a head's segments from `begin` up to `end`, each lane for two neighbouring columns. The
  /// lanes work out the segments' scales side by side, and then apply them in order.
  [[nodiscard]] __device__ merged merge(int begin, int end, int head, int column) const {
    constexpr int together = 20;  // Segments whose loads are in flight at once.
    const int lane = lane_index();
    merged result;
#pragma unroll 1
    for (int start = begin; start < end; start += together) {
      const int count = min(together, end - start);
      const float* const record = at(start, head);
      float2 own = {minus_infinity, 0};  // Past the end, a segment changes nothing.
      if (lane < count)
        own = __ldcg(reinterpret_cast<const float2*>(record + (lane * heads * size) + HeadSize));
      float2 sums[together] = {};
#pragma unroll
      for (int i = 0; i < together; ++i) {
        if (i < count)
          sums[i] = __ldcg(reinterpret_cast<const float2*>(record + (i * heads * size) + column));
      }
      float reference = __shfl_up_sync(all_lanes, own.x, 1);
      if (lane == 0) reference = result.reference;
#pragma unroll
      for (int distance = 1; distance < warp_size; distance *= 2)
        reference = fmaxf(reference, __shfl_up_sync(all_lanes, reference, distance));
      const merge_scales own_scales(reference, own.x);
      result.reference = __shfl_sync(all_lanes, reference, warp_size - 1);
#pragma unroll
      for (int i = 0; i < together; ++i) {
        if (i % 4 == 0 && i >= count) break;
        merge_scales scales = own_scales;
        scales.before = __shfl_sync(all_lanes, scales.before, i);
        scales.segment = __shfl_sync(all_lanes, scales.segment, i);
        result.total = scales(result.total, __shfl_sync(all_lanes, own.y, i));
        result.sums = {scales(result.sums.x, sums[i].x), scales(result.sums.y, sums[i].y)};
      }
    }
    return result;
  }
};

}  // namespace stagecraft::cuda_kernels
