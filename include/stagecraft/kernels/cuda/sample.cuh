#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cub/block/block_reduce.cuh>
#include <cuda/functional>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/cuda/block.cuh"
#include "stagecraft/kernels/cuda/draw.cuh"
#include "stagecraft/kernels/cuda/launch.cuh"

namespace stagecraft {
namespace cuda_kernels {

/// A step's requests and results, for `draw_kernel`.
struct batch_rows {
  batch_view batch;

  [[nodiscard]] __device__ sampling_request request(int row) const {
    return {batch.requests[row].sampling, batch.positions[batch.requests[row].token]};
  }
  [[nodiscard]] __device__ static int samples() { return 1; }
  __device__ void publish(int row, int /*sample*/, token_id token) const { batch.publish(row, token); }
};

/// For a step without filters, where it draws what `draw_kernel` would, in one pass over the whole GPU.
/// The grid is (outputs, blocks that share a row); the last block of a row to finish publishes its token.
template <int Threads, int Together>
__global__ __launch_bounds__(Threads) void sample_kernel(const __grid_constant__ sample_call call,
                                                         const __grid_constant__ batch_view batch) {
  using reduce = cub::BlockReduce<ranked_token::bits, Threads>;
  __shared__ typename reduce::TempStorage storage;
  let_next_kernel_start();
  const int output = static_cast<int>(blockIdx.x);
  const output_request request = batch.requests[output];
  const noisy_score score(request.sampling, batch.positions[request.token]);
  const float* logits = call.logits.row<float>(output);
  const int first = (static_cast<int>(blockIdx.y) * Threads * Together) + thread_index();
  wait_for_inputs();

  float values[Together];
#pragma unroll
  for (int i = 0; i < Together; ++i) values[i] = logits[min(first + (i * Threads), call.logits.width - 1)];
  ranked_token::bits best = 0;
#pragma unroll
  for (int i = 0; i < Together; ++i) {
    const token_id token = min(first + (i * Threads), call.logits.width - 1);
    best = max(best, ranked_token::make(score(values[i], token), token));
  }
  best = reduce(storage).Reduce(best, ::cuda::maximum<>{});
  sample_state& state = call.states[output];
  if (thread_index() == 0) atomicMax(&state.best, best);
  if (is_last_block(state.arrivals, static_cast<int>(gridDim.y)) && thread_index() == 0) {
    batch.publish(output, ranked_token::token_of(atomicExch(&state.best, 0)));
  }
}

template <int Threads>
__global__ __launch_bounds__(Threads) void target_logprob_kernel(const __grid_constant__ sample_call call,
                                                                 const __grid_constant__ batch_view batch) {
  using reduce = cub::BlockReduce<float, Threads>;
  __shared__ typename reduce::TempStorage storage;
  __shared__ float row_largest;
  let_next_kernel_start();
  const int output = static_cast<int>(blockIdx.x);
  const token_id target = batch.requests[output].target;
  const float* logits = call.logits.row<float>(output);
  wait_for_inputs();
  if (target == no_token) return;

  float largest = -INFINITY;
  for (int i = thread_index(); i < call.logits.width; i += Threads) largest = fmaxf(largest, logits[i]);
  largest = reduce(storage).Reduce(largest, ::cuda::maximum<>{});
  if (thread_index() == 0) row_largest = largest;
  __syncthreads();
  float total = 0;
  for (int i = thread_index(); i < call.logits.width; i += Threads) total += expf(logits[i] - row_largest);
  total = reduce(storage).Sum(total);
  if (thread_index() == 0) batch.results[output].target_logprob = logits[target] - row_largest - logf(total);
}

}  // namespace cuda_kernels

template <std::same_as<sample_call> Call>
auto kernel_for(cuda /*backend*/, const Call& /*call*/) {
  using namespace cuda_kernels;
  return [](const Call& call, const step& on) {
    constexpr int threads = 256;
    constexpr int together = 8;
    const int outputs = on.batch.outputs;
    if (on.batch.has_filters) {
      launch_draw(*on.queue,
                  logits_view<float>{call.logits.template row<float>(0), outputs, call.logits.width},
                  batch_rows{on.batch});
    } else {
      on.queue->launch(sample_kernel<threads, together>,
                       {dim3(outputs, ceil_div(call.logits.width, threads * together)), threads}, call,
                       on.batch);
    }
    if (on.batch.has_targets)
      on.queue->launch(target_logprob_kernel<1024>, {dim3(outputs), 1024}, call, on.batch);
  };
}

}  // namespace stagecraft
