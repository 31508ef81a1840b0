#pragma once

#include <concepts>

#include "stagecraft/kernels/common/expert_calls.hpp"
#include "stagecraft/kernels/common/sampling_math.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/warp.cuh"

namespace stagecraft {
namespace cuda_kernels {

__device__ inline ranked_token::bits warp_best(ranked_token::bits own) {
  const auto value = static_cast<unsigned>(own >> 32U);
  const unsigned best = __reduce_max_sync(all_lanes, value);
  return (ranked_token::bits{best} << 32U) |
         __reduce_max_sync(all_lanes, value == best ? static_cast<unsigned>(own) : 0U);
}

/// A block is one warp, for one row. NaN ranks first, and so spreads to every share.
template <class Call>
__global__ __launch_bounds__(warp_size) void route_kernel(const __grid_constant__ Call call) {
  let_next_kernel_start();
  const auto row = static_cast<int>(blockIdx.x);
  const int candidates = call.input.width;
  const route_row routes(call.output, row);
  auto* const ranks = reinterpret_cast<ranked_token::bits*>(dynamic_shared());
  ranked_token::bits* const chosen = ranks + candidates;
  wait_for_inputs();
#pragma unroll 4
  for (int i = lane_index(); i < candidates; i += warp_size)
    ranks[i] = ranked_token::make(call.input.template row<float>(row)[i], i);

  ranked_token::bits highest = ~ranked_token::bits{};
  for (int choice = 0; choice < routes.count; ++choice) {
    ranked_token::bits best = 0;
#pragma unroll 4
    for (int i = lane_index(); i < candidates; i += warp_size)
      best = max(best, ranks[i] <= highest ? ranks[i] : 0);
    best = warp_best(best);
    if (lane_index() == 0) chosen[choice] = best;
    highest = best - 1;
  }
  __syncwarp();

  const auto weight_of = [largest = ranked_token::value_of(chosen[0])](ranked_token::bits rank) {
    return expf(ranked_token::value_of(rank) - largest);
  };
  float total = 0;
  for (int i = lane_index(); i < (call.renormalise ? routes.count : candidates); i += warp_size)
    total += weight_of((call.renormalise ? chosen : ranks)[i]);
  total = warp_sum(total);
  for (int i = lane_index(); i < routes.count; i += warp_size) {
    routes.experts[i] = static_cast<float>(~static_cast<unsigned>(chosen[i]));
    routes.shares[i] = weight_of(chosen[i]) / total;
  }
}

inline void require_few_enough_experts(int count) {
  require_between("the number of experts on the cuda back end", count, 1, 4096);
}

}  // namespace cuda_kernels

template <std::same_as<route_call> Call>
auto kernel_for(cuda /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  require_few_enough_experts(call.input.width);
  return [](const Call& bound, const step& on) {
    const int ranks = bound.input.width + (bound.output.width / 2);
    on.queue->launch(
        route_kernel<Call>,
        {dim3(on.batch.rows_of(bound.input)), warp_size, ranks * int{sizeof(ranked_token::bits)}}, bound);
  };
}

}  // namespace stagecraft
