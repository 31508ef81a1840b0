#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/kernels/common/sampling_math.hpp"
#include "stagecraft/kernels/cuda/team.cuh"

namespace stagecraft::cuda_kernels {

/// Top-p from 128,256 logits on an H100 at batch 1 / 256: 14 / 103 us. With 128 threads and 8 resident,
/// 17 / 149. With 1,024 bins, 15 / 111; with those, 32 loads together and 3 resident, 14 / 124. The 62 rows
/// that run at once stay in the L2 cache between passes.
struct sampler_tuning {
  static constexpr int blocks = 8;  ///< For each row.
  static constexpr int threads = 256;
  static constexpr int resident = 4;  ///< Blocks on a processor.
  static constexpr int bins = 512;
  static constexpr int together = 16;  ///< Loads that a thread has in flight.
};

using row_team = team<sampler_tuning::blocks, sampler_tuning::threads, sampler_tuning::bins>;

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
    for_all([&](float logit, token_id /*token*/) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(logit));
      if (logit > -INFINITY) least = fminf(least, logit);
    });
    largest_ = largest;
    // If each warp has its part of k at or above some value, the team has k at or above the least of these.
    std::uint32_t left = key_of(largest);
    std::uint32_t bound = 0;
#pragma unroll 1
    for (int taken = 0; taken < min(k, row_team::threads + 1); taken += row_team::warps) {
      bound = __reduce_max_sync(all_lanes, left);
      if (left == bound) left = 0;
    }
    const uint3 keys = team.largest(uint3{key_of(largest), ~key_of(least), ~bound});
    return {value_of_key(keys.x), value_of_key(~keys.y), value_of_key(max(~keys.y, ~keys.z))};
  }

  [[nodiscard]] __device__ bool reaches(float floor) const { return largest_ >= floor; }

  /// Calls `visit(logit, token)` for each logit, and for some minus infinities. For little work on many
  /// logits.
  __device__ void for_all(auto visit) const {
    for (int start = 0; start < count_; start += together) {
      float logits[together];
      load(start, logits);
#pragma unroll
      for (int i = 0; i < together; ++i) {
        if (i % 8 == 0 && i >= count_ - start) break;
        visit(logits[i], row_team::member() + ((start + i) * stride));
      }
    }
  }

  /// Calls `visit(logit, token)` for the logits from `floor` up, which is above minus infinity. The lanes of
  /// a warp make their calls side by side, wherever their logits are.
  __device__ void for_each_from(float floor, auto visit) const {
    if (!reaches(floor)) return;
    for (int start = 0; start < count_; start += 32) {
      std::uint32_t wanted = 0;
#pragma unroll 1
      for (int part = 0; part < min(32, count_ - start); part += together) {
        float logits[together];
        load(start + part, logits);
        std::uint32_t found = 0;
#pragma unroll
        for (int i = 0; i < together; ++i) {
          if (logits[i] >= floor) found |= 1U << i;
        }
        wanted |= found << part;
      }
      while (wanted != 0) {
        const int last = 31 - __clz(static_cast<int>(wanted));
        wanted ^= 1U << last;
        const unsigned offset = (start + last) * stride;
        visit(static_cast<float>(first_[offset]), static_cast<token_id>(row_team::member() + offset));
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
    for (int i = 0; i < together; ++i)
      logits[i] = i < left ? static_cast<float>(from[i * stride]) : -INFINITY;
  }

  const T* first_;
  int count_;
  float largest_ = INFINITY;
};

}  // namespace stagecraft::cuda_kernels
