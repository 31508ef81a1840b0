#pragma once

#include <concepts>

#include "stagecraft/kernels/cuda/hopper_linear.cuh"
#include "stagecraft/kernels/cuda/linear_few.cuh"
#include "stagecraft/kernels/cuda/linear_many.cuh"

namespace stagecraft {
namespace cuda_kernels {

/// Only up to eight rows may have a fused norm.
template <class T, class Tail>
void launch_linear(const linear_call<Tail>& call, const step& on) {
  const int rows = on.batch.rows_of(call.input);
  if (rows <= gpu_layout::few_tokens) return launch_linear_few<T>(call, rows, *on.queue);
  require(!call.norm.enabled, "linear: a norm fuses for at most {} rows, not {}", gpu_layout::few_tokens,
          rows);
  launcher& queue = *on.queue;
  if (!has_hopper_linear<T, Tail>(queue)) return launch_linear_many<T>(call, rows, queue);
  launch_hopper_linear<T>(
      call, best_tiling(kind_of(call), call.weight, rows, queue.processors(), queue.shared_bytes()), queue);
}

}  // namespace cuda_kernels

template <std::derived_from<cuda> Backend, class Tail>
auto kernel_for(Backend /*backend*/, const linear_call<Tail>& call) {
  using namespace cuda_kernels;
  require_whole_vectors("linear", call.input);
  return for_type<Backend>(call.input.type, []<class T>(T) { return &launch_linear<T, Tail>; });
}

}  // namespace stagecraft
