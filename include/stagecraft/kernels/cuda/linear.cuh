#pragma once

#include <concepts>
#include <utility>

#include "stagecraft/kernels/cuda/hopper_linear.cuh"
#include "stagecraft/kernels/cuda/linear_few.cuh"
#include "stagecraft/kernels/cuda/linear_many.cuh"
#include "stagecraft/kernels/cuda/rows.cuh"

namespace stagecraft {
namespace cuda_kernels {

template <class T, class Formats, class Tail>
void launch_best_tiling(const linear_call<Tail>& call, int rows, launcher& queue) {
  launch_hopper_linear<T, Formats>(
      call, best_tiling(kind_of(call), call.weight, rows, queue.processors(), queue.shared_bytes()), queue);
}

/// A norm can be fused for up to eight rows, or for a weight that takes FP8 inputs; never with an order.
template <class T, class Formats = plain_weights, class Tail>
void launch_linear(linear_call<Tail> call, const step& on) {
  const int rows = on.batch.rows_of(call.input);
  launcher& queue = *on.queue;
  if constexpr (Formats::template has<fp8_format>) {
    if (gpu_layout::takes_fp8_inputs(call.weight.coding, call.weight.columns)) {
      if (has_hopper_linear<T, Tail>(queue)) {
        call.input = round_to_fp8<T>(call.input, call.norm, rows, call.scratch, queue);
        return launch_best_tiling<T, fp8_products>(call, rows, queue);
      }
      if (call.norm.enabled) {
        const tensor input = call.input;
        call.input.data = call.scratch;
        launch_norm<T>({input, std::exchange(call.norm, {}), call.input}, on);
      }
    }
  }
  if (call.weight.order != nullptr)
    call.input = reorder_columns<T>(call.input, call.weight.order, call.scratch, on);
  if (rows <= gpu_layout::few_tokens) return launch_linear_few<T, Formats>(call, rows, queue);
  require(!call.norm.enabled, "linear: a norm fuses for at most {} rows, not {}", gpu_layout::few_tokens,
          rows);
  if (!has_hopper_linear<T, Tail>(queue)) return launch_linear_many<T, Formats>(call, rows, queue);
  launch_best_tiling<T, Formats>(call, rows, queue);
}

}  // namespace cuda_kernels

template <std::derived_from<cuda> Backend, class Tail>
auto kernel_for(Backend /*backend*/, const linear_call<Tail>& call) {
  using namespace cuda_kernels;
  require_whole_vectors("linear", call.input);
  return for_weight<Backend>(call.input.type, call.weight, []<class T, class Formats>(T, Formats) {
    return &launch_linear<T, Formats, Tail>;
  });
}

}  // namespace stagecraft
