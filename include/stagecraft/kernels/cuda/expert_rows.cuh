#pragma once

#include <cmath>
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "stagecraft/kernels/common/expert_calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/thread.cuh"

/// Kernels that take rows to their experts and back. A *pick* is one choice of one row, and they are numbered
/// row by row.
namespace stagecraft::cuda_kernels {

struct expert_picks {
  tensor routes;
  int experts;  ///< This and the next two are those of `experts_call`.
  int first_expert = 0;
  int other_experts = 0;

  [[nodiscard]] __host__ __device__ int per_row() const { return routes.width / 2; }

  /// An index that is out of range becomes a valid one, and gets a share of NaN.
  [[nodiscard]] __device__ int expert(int pick) const { return min(max(named(pick), 0), experts - 1); }
  [[nodiscard]] __device__ bool is_elsewhere(int pick) const {
    return other_experts > 0 && named(pick) != expert(pick);
  }
  [[nodiscard]] __device__ float share(int row, int choice) const {
    const route_row own(routes, row);
    const float index = own.experts[choice];
    const float share = own.shares[choice];
    return index >= 0 && index < static_cast<float>(experts + other_experts) ? share : NAN;
  }

 private:
  [[nodiscard]] __device__ route_row row_of(int pick) const { return {routes, pick / per_row()}; }
  [[nodiscard]] __device__ int named(int pick) const {
    return static_cast<int>(__ldcg(row_of(pick).experts + (pick % per_row()))) - first_expert;
  }
};

/// The picks in the order of their experts. Among one expert's the order may vary, which changes no result.
struct sorted_picks {
  int* run_count;
  gpu_layout::token_run* runs;
  int* places;  ///< Of each pick; negative for another rank's.

  /// Takes `gpu_layout::sorting_bytes`.
  sorted_picks(void* memory, int picks, int experts)
      : run_count(static_cast<int*>(memory)),
        runs(static_cast<gpu_layout::token_run*>(memory) + 1),
        places(
            reinterpret_cast<int*>(runs + gpu_layout::most_runs(picks, experts, gpu_layout::shortest_run))) {}
};

/// One block, with an integer of shared memory for each expert.
template <int Threads>
__global__ __launch_bounds__(Threads) void sort_picks_kernel(const __grid_constant__ expert_picks picks,
                                                             int count, int longest_run,
                                                             const __grid_constant__ sorted_picks sorted) {
  using scan = cub::BlockScan<std::uint64_t, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename scan::TempStorage storage;
  let_next_kernel_start();
  int* const tallies = reinterpret_cast<int*>(dynamic_shared());
  for (int expert = thread_index(); expert < picks.experts; expert += Threads) tallies[expert] = 0;
  __syncthreads();
  wait_for_inputs();
  for (int pick = thread_index(); pick < count; pick += Threads)
    sorted.places[pick] = picks.is_elsewhere(pick) ? -1 : atomicAdd(&tallies[picks.expert(pick)], 1);

  std::uint64_t earlier = 0;  // Runs in the high half, and picks in the low.
  for (int first = 0; first < picks.experts; first += Threads) {
    __syncthreads();
    const int expert = first + thread_index();
    const int own = expert < picks.experts ? tallies[expert] : 0;
    std::uint64_t before = 0;
    std::uint64_t all = 0;
    scan(storage).ExclusiveSum((std::uint64_t(ceil_div(own, longest_run)) << 32U) + own, before, all);
    before += earlier;
    earlier += all;
    const auto start = static_cast<int>(before);
    if (own > 0) tallies[expert] = start;
    gpu_layout::token_run* run = sorted.runs + (before >> 32U);
    for (int done = 0; done < own; done += longest_run)
      *run++ = {expert, start + done, start + min(done + longest_run, own)};
  }
  if (thread_index() == 0) *sorted.run_count = static_cast<int>(earlier >> 32U);
  __syncthreads();
  for (int pick = thread_index(); pick < count; pick += Threads)
    sorted.places[pick] += picks.is_elsewhere(pick) ? 0 : tallies[picks.expert(pick)];
}

/// Copies each row to the places of its picks. Here and below, the grid is (rows, runs of vectors).
template <int Threads>
__global__ __launch_bounds__(Threads) void spread_rows_kernel(tensor input, int per_row, const int* places,
                                                              tensor output) {
  let_next_kernel_start();
  const auto row = static_cast<int>(blockIdx.x);
  const int column = ((static_cast<int>(blockIdx.y) * Threads) + thread_index()) * 8;
  wait_for_inputs();
  if (column >= input.width) return;
  const uint4 values = *reinterpret_cast<const uint4*>(input.row<std::uint16_t>(row) + column);
#pragma unroll 4
  for (int choice = 0; choice < per_row; ++choice) {
    const int place = __ldcg(places + (row * per_row) + choice);
    if (place >= 0) *reinterpret_cast<uint4*>(output.row<std::uint16_t>(place) + column) = values;
  }
}

/// Adds the results of each row's picks, in order. Without `places` they are not sorted.
template <class T, int Threads>
__global__ __launch_bounds__(Threads) void blend_rows_kernel(tensor results,
                                                             const __grid_constant__ expert_picks picks,
                                                             const int* places, tensor output) {
  let_next_kernel_start();
  const auto row = static_cast<int>(blockIdx.x);
  const int column = ((static_cast<int>(blockIdx.y) * Threads) + thread_index()) * 8;
  wait_for_inputs();
  if (column >= output.width) return;
  constexpr int together = 8;  // So that their loads are in flight at once.
  float sums[8] = {};
  for (int first = 0; first < picks.per_row(); first += together) {
    uint4 loaded[together];
    float shares[together];
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const int choice = min(first + i, picks.per_row() - 1);
      const int pick = (row * picks.per_row()) + choice;
      shares[i] = picks.share(row, choice);
      loaded[i] = picks.is_elsewhere(pick)
                      ? uint4{}
                      : *reinterpret_cast<const uint4*>(
                            results.row<T>(places != nullptr ? places[pick] : pick) + column);
    }
#pragma unroll
    for (int i = 0; i < together; ++i) {
      if (first + i >= picks.per_row()) break;
      float values[8];
      unpack8<T>(loaded[i], values);
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] = fmaf(shares[i], values[j], sums[j]);
    }
  }
  store8(output.row<T>(row) + column, sums);
}

}  // namespace stagecraft::cuda_kernels
