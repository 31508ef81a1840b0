#pragma once

#include <algorithm>
#include <array>

#include "stagecraft/kernels/cuda/runtime.cuh"

namespace stagecraft::timing {

inline constexpr int runs = 7;
inline constexpr int replays = 5;

/// As the peers are timed: the median of seven runs of five replays. `graph_of(i)` gives replay `i`'s graph.
double replay_microseconds(cudaStream_t stream, const auto& graph_of) {
  using cuda_kernels::check;
  std::array<cuda_kernels::owned_event, 2> marks;
  for (cuda_kernels::owned_event& mark : marks) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "creating an event");
    mark.reset(event);
  }
  std::array<float, runs> milliseconds{};
  for (int run = 0; run < runs; ++run) {
    check(cudaEventRecord(marks[0].get(), stream), "timing");
    for (int i = 0; i < replays; ++i)
      check(cudaGraphLaunch(graph_of((run * replays) + i), stream), "replaying");
    check(cudaEventRecord(marks[1].get(), stream), "timing");
    check(cudaEventSynchronize(marks[1].get()), "replaying");
    check(cudaEventElapsedTime(&milliseconds[run], marks[0].get(), marks[1].get()), "timing");
  }
  std::ranges::sort(milliseconds);
  return milliseconds[runs / 2] * 1e3 / replays;
}

}  // namespace stagecraft::timing
