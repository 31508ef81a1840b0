#pragma once

#include <algorithm>
#include <array>
#include <concepts>

#include "stagecraft/kernels/cuda/expert_rows.cuh"
#include "stagecraft/kernels/cuda/linear.cuh"
#include "stagecraft/kernels/cuda/route.cuh"

/// Experts on the linears' own kernels, which find their matrix in the routes. So the host never sees a
/// route, and a row gets the same bits in any batch.
namespace stagecraft {
namespace cuda_kernels {

/// One of the two products, with a row for each pick.
struct expert_product {
  linear_call<> call;
  int tiles_each;  ///< From one expert's matrix to the next.
};

/// Gives each pick its own blocks of `linear_few`. Those of another rank's pick end here.
struct picked_matrix {
  expert_picks picks;
  int tiles_each;
  bool is_first;  ///< Its input has one row for all of a token's picks.

  /// The first product lets the second start only after its own wait, so that one may read the routes at
  /// once.
  __device__ few_site operator()(int pick) const {
    if (is_first) wait_for_inputs();
    if (picks.is_elsewhere(pick)) {
      if (blockIdx.x == 0) wait_for_inputs();  // Even if no pick is this rank's, a block must wait.
      asm volatile("exit;");
    }
    return {picks.expert(pick) * tiles_each, is_first ? pick / picks.per_row() : pick, pick};
  }
};

/// The tokens of a GEMM's tile, given how many an expert has on average.
template <class T>
int run_length_for(int picks, int experts, launcher& queue) {
  if (!has_hopper_linear<T, epilogue<>>(queue)) return 64;
  return picks <= 16 * experts ? 32 : (picks <= 48 * experts ? 64 : 128);
}

template <class T, class Formats>
void multiply_runs(const linear_call<>& call, int picks, const run_list& runs, launcher& queue) {
  if (!has_hopper_linear<T, epilogue<>>(queue))
    return launch_linear_many<T, Formats>(call, picks, queue, runs);
  weight_view one = call.weight;
  one.rows = tiles_of(call) * gpu_layout::tile_rows;
  one.coding.coarse_inputs = false;
  // With under four tiles for each processor, smaller ones share the work more evenly.
  const int groups = runs.most * ceil_div(one.rows, 128) < 4 * queue.processors() ? 1 : 2;
  linear_tiling tiling({.width = runs.longest, .groups = groups}, tail_kind::other, one,
                       runs.most * runs.longest, queue.processors(), queue.shared_bytes());
  tiling.tokens = picks;
  tiling.blocks = std::min(tiling.tiles, queue.processors());
  tiling.runs = runs;
  launch_hopper_linear<T, Formats, true>(call, tiling, queue);
}

template <class Backend, class T>
void launch_experts(const experts_call& call, const step& on) {
  constexpr int row_threads = 64;
  constexpr int sort_threads = 512;
  launcher& queue = *on.queue;
  const expert_picks picks{call.routes, call.experts, call.first_expert, call.other_experts};
  const int rows = on.batch.rows_of(call.input);
  const int count = rows * picks.per_row();
  const tensor activated{call.activated.data, call.width, call.input.type};
  const tensor results{call.results.data, call.input.width, call.input.type};
  const launch_shape each_vector{dim3(rows, ceil_div(results.width, 8 * row_threads)), row_threads};
  // While picks seldom share an expert, reading its weights for each costs less than sorting.
  const bool sorts =
      rows > 1 && (rows > gpu_layout::few_tokens || 2 * count > call.experts + call.other_experts);
  const std::array products{expert_product{{.input = sorts ? results : call.input,
                                            .weight = call.gate_up,
                                            .tail = {.paired = true, .binary = {call.function}},
                                            .output = activated},
                                           2 * call.first_gate_row(1) / gpu_layout::tile_rows},
                            expert_product{{.input = activated, .weight = call.down, .output = results},
                                           call.first_down_row(1) / gpu_layout::tile_rows}};

  const sorted_picks sorted(call.sorting, count, call.experts);
  const int longest = run_length_for<T>(count, call.experts + call.other_experts, queue);
  if (sorts) {
    queue.launch(sort_picks_kernel<sort_threads>, {dim3(1), sort_threads, call.experts * int{sizeof(int)}},
                 picks, count, longest, sorted);
    queue.launch(spread_rows_kernel<row_threads>, each_vector, call.input, picks.per_row(), sorted.places,
                 results);
  }
  for (const expert_product& product : products) {
    for_weight<Backend>(call.input.type, product.call.weight, [&]<class Same, class Formats>(Same, Formats) {
      if (sorts) {
        multiply_runs<Same, Formats>(
            product.call, count,
            {sorted.runs, sorted.run_count, gpu_layout::most_runs(count, call.experts, longest), longest,
             product.tiles_each},
            queue);
      } else {
        launch_linear_few<Same, Formats>(product.call, 1, queue, count,
                                         picked_matrix{picks, product.tiles_each, product.call.tail.paired});
      }
    });
  }
  queue.launch(blend_rows_kernel<T, row_threads>, each_vector, results, picks,
               sorts ? sorted.places : nullptr, call.output);
}

}  // namespace cuda_kernels

template <std::derived_from<cuda> Backend, std::same_as<experts_call> Call>
auto kernel_for(Backend /*backend*/, const Call& call) {
  using namespace cuda_kernels;
  require_few_enough_experts(call.experts);
  require_whole_vectors("experts", call.input);
  require_whole_vectors("experts: the down projection", {nullptr, call.width});
  return for_type<Backend>(call.input.type, []<class T>(T) { return &launch_experts<Backend, T>; });
}

}  // namespace stagecraft
