#pragma once

#include <cstdint>

#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/softmax.cuh"

namespace stagecraft::cuda_kernels {

/// Counts `done` of `all` segments as written. True if they were the last; the counter is then zero again, and
/// the caller sees what the others wrote.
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

  [[nodiscard]] __device__ float* at(int segment, int head) const { return first + (((static_cast<std::int64_t>(segment) * heads) + head) * size); }

  struct merged {
    float2 sums = {0, 0};
    float reference = minus_infinity;
    float total = 0;
  };

  /// Two neighbouring columns of a head, over the segments from `begin` up to `end`.
  [[nodiscard]] __device__ merged merge(int begin, int end, int head, int column) const {
    constexpr int together = 10;  // Segments whose loads are in flight at once.
    merged result;
#pragma unroll 1
    for (int start = begin; start < end; start += together) {
      float2 sums[together];
      float2 weights[together];
#pragma unroll
      for (int i = 0; i < together; ++i) {
        const float* record = at(min(start + i, end - 1), head);
        sums[i] = __ldcg(reinterpret_cast<const float2*>(record + column));
        weights[i] = __ldcg(reinterpret_cast<const float2*>(record + HeadSize));
      }
#pragma unroll
      for (int i = 0; i < together; ++i) {  // A segment past the end gets a weight of 0.
        const merge_scales scales(result.reference, start + i < end ? weights[i].x : minus_infinity);
        result.total = scales(result.total, weights[i].y);
        result.sums = {scales(result.sums.x, sums[i].x), scales(result.sums.y, sums[i].y)};
      }
    }
    return result;
  }
};

}  // namespace stagecraft::cuda_kernels
