#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/kernels/common/sampling_math.hpp"
#include "stagecraft/kernels/cuda/team.cuh"

#ifndef TB
#define TB 8
#define TT 512
#define TR 2
#define TG 16
#endif
namespace stagecraft::cuda_kernels {

struct sampler_tuning {
  static constexpr int blocks = TB;  ///< For each row.
  static constexpr int threads = TT;
  static constexpr int resident = TR;  ///< Blocks on a processor.
  static constexpr int together = TG;  ///< Loads that a thread has in flight.
};

using row_team = team<sampler_tuning::blocks, sampler_tuning::threads>;

struct row_extent {
  float largest;  ///< NaN if any logit is.
  float least;    ///< Of the logits above minus infinity.
  float bound;    ///< At least `least`, and no logit below it is among the best k.
};

/// One thread's share of a row: every `row_team::threads`-th logit. Each pass reads them again, from the L2
/// cache, so a row may have any length.
template <class T>
class logit_share {
 public:
  __device__ logit_share(const T* row, int vocabulary)
      : first_(row + row_team::member()), count_(ceil_div(vocabulary - row_team::member(), stride)) {}

  /// The first pass, which the whole team makes. Later ones skip a share that has nothing for them.
  __device__ row_extent measure(row_team& team, int k) {
    float largest = -INFINITY;
    float least = INFINITY;
    for_all([&](float logit) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(logit));
      if (logit > -INFINITY) least = fminf(least, logit);
    });
    largest_ = largest;
    // If each warp has its part of k at or above some value, the team has k at or above the least of these.
    std::uint32_t left = key_of(largest);
    std::uint32_t bound = 0;
    for (int taken = 0; taken < min(k, row_team::threads + 1); taken += row_team::warps) {
      bound = __reduce_max_sync(all_lanes, left);
      if (left == bound) left = 0;
    }
    const uint3 keys = team.reduce(uint3{key_of(largest), key_of(least), bound}, [](uint3 a, uint3 b) {
      return uint3{max(a.x, b.x), min(a.y, b.y), min(a.z, b.z)};
    });
    return {value_of_key(keys.x), value_of_key(keys.y), value_of_key(max(keys.y, keys.z))};
  }

  [[nodiscard]] __device__ bool reaches(float floor) const { return largest_ >= floor; }
  [[nodiscard]] __device__ float largest() const { return largest_; }

  /// Calls `visit(logit)` for each logit, and for some minus infinities. For little work on many logits.
  __device__ void for_all(auto visit) const {
    for (int start = 0; start < count_; start += together) {
      float logits[together];
      load(start, logits);
#pragma unroll
      for (int i = 0; i < together; ++i) {
        if (i % 8 == 0 && i >= count_ - start) break;
        visit(logits[i]);
      }
    }
  }

  /// Calls `visit(logit, token)` for the logits from `floor` up, which is above minus infinity. The lanes of
  /// a warp make their calls side by side, wherever their logits are.
  __device__ void for_each_from(float floor, auto visit) const {
    if (!reaches(floor)) return;
    for (int start = 0; start < count_; start += together) {
      float logits[together];
      load(start, logits);
      std::uint32_t wanted = 0;
#pragma unroll
      for (int i = 0; i < together; ++i) {
        if (logits[i] >= floor) wanted |= 1U << i;
      }
      for (; wanted != 0; wanted &= wanted - 1) {
        const int offset = (start + __ffs(static_cast<int>(wanted)) - 1) * stride;
        visit(static_cast<float>(first_[offset]), row_team::member() + offset);
      }
    }
  }

 private:
  static constexpr int stride = row_team::threads;
  static constexpr int together = sampler_tuning::together;

  __device__ void load(int start, float (&logits)[together]) const {
    const T* from = first_ + (start * stride);
    const int left = count_ - start;
#pragma unroll
    for (int i = 0; i < together; ++i) logits[i] = i < left ? static_cast<float>(from[i * stride]) : -INFINITY;
  }

  const T* first_;
  int count_;
  float largest_ = INFINITY;
};

}  // namespace stagecraft::cuda_kernels
