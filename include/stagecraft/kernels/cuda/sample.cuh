#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cub/block/block_reduce.cuh>
#include <cuda/functional>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/cuda/adjust_logits.cuh"
#include "stagecraft/kernels/cuda/block.cuh"
#include "stagecraft/kernels/cuda/draw.cuh"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/logprobs.cuh"

namespace stagecraft {
namespace cuda_kernels {

/// A step's requests and results, as the sampler's kernels reach them.
struct batch_rows {
  batch_view batch;
  logits_view<float> raw;

  /// `count` of the outputs, for drawing.
  [[nodiscard]] batch_rows from(int first, int count) const {
    batch_rows some{batch, {raw.row(first), count, raw.vocabulary}};
    some.batch.requests += first;
    some.batch.rules += first;
    some.batch.sampled += first;
    some.batch.results += first;
    return some;
  }

  [[nodiscard]] __device__ sampling_request request(int row) const {
    return {batch.requests[row].sampling, batch.positions[batch.requests[row].token]};
  }
  [[nodiscard]] __device__ static int samples() { return 1; }
  /// A bias may be infinite, but the model's own logit may not.
  __device__ void publish(int row, int /*sample*/, token_id token) const {
    batch.publish(row, token != no_token && raw.row(row)[token] == INFINITY ? no_token : token);
  }

  [[nodiscard]] __device__ logit_rules rules(int row) const { return batch.rules[row]; }
  [[nodiscard]] __device__ token_id past_token(int row, const logit_rules& /*rules*/, int position) const {
    return batch.past_token(row, position);
  }

  [[nodiscard]] __device__ int top_count(int row) const { return batch.requests[row].logprobs; }
  [[nodiscard]] __device__ token_logprob* top(int row) const { return batch.top + (row * most_top_logprobs); }
  __device__ void score(int row, auto describe) const {
    const token_id target = batch.requests[row].target;
    if (row_team::member() == 0)
      batch.results[row].logprob = describe(target == no_token ? batch.sampled[row] : target).logprob;
  }
};

/// For a step without filters, where it draws what `draw_kernel` would, in one pass over the whole GPU.
/// The grid is (outputs, blocks that share a row); the last block of a row to finish publishes its token.
template <int Threads, int Together>
__global__ __launch_bounds__(Threads) void sample_kernel(const __grid_constant__ logits_view<float> drawn,
                                                         sample_state* states,
                                                         const __grid_constant__ batch_rows rows) {
  const batch_view& batch = rows.batch;
  using reduce = cub::BlockReduce<ranked_token::bits, Threads>;
  __shared__ typename reduce::TempStorage storage;
  let_next_kernel_start();
  const int output = static_cast<int>(blockIdx.x);
  const output_request request = batch.requests[output];
  const noisy_score score(request.sampling, batch.positions[request.token]);
  const float* logits = drawn.row(output);
  wait_for_inputs();

  ranked_token::bits best = 0;
#pragma unroll 1
  for (int first = (static_cast<int>(blockIdx.y) * Threads * Together) + thread_index();
       first < drawn.vocabulary; first += static_cast<int>(gridDim.y) * Threads * Together) {
    float values[Together];
#pragma unroll
    for (int i = 0; i < Together; ++i) values[i] = logits[min(first + (i * Threads), drawn.vocabulary - 1)];
#pragma unroll
    for (int i = 0; i < Together; ++i) {
      const token_id token = min(first + (i * Threads), drawn.vocabulary - 1);
      best = max(best, ranked_token::make(score(values[i], token), token));
    }
  }
  best = reduce(storage).Reduce(best, ::cuda::maximum<>{});
  sample_state& state = states[output];
  if (thread_index() == 0) atomicMax(&state.best, best);
  if (is_last_block(state.arrivals, static_cast<int>(gridDim.y)) && thread_index() == 0) {
    best = atomicExch(&state.best, 0);
    const token_id token = ranked_token::token_of(best);
    ranked_token::value_of(best) < INFINITY ? batch.publish(output, token) : rows.publish(output, 0, token);
  }
}

/// Draws for the outputs of `rows`, after their rules if the step has any.
template <int Threads, int Together>
void launch_draws(const sample_call& call, const batch_rows& rows, launcher& queue) {
  logits_view<float> logits = rows.raw;
  if (rows.batch.has_rules) {
    launch_adjust_logits(queue, rows.raw, call.scratch, rows, no_processor{});
    logits.data = call.scratch;
  }
  if (rows.batch.has_filters) return launch_draw(queue, logits, rows);
  const int blocks =
      std::clamp(queue.processors() * 8 / logits.rows, 1, ceil_div(logits.vocabulary, Threads * Together));
  queue.launch(sample_kernel<Threads, Together>, {dim3(logits.rows, blocks), Threads}, logits, call.states,
               rows);
}

}  // namespace cuda_kernels

template <std::same_as<sample_call> Call>
auto kernel_for(cuda /*backend*/, const Call& /*call*/) {
  using namespace cuda_kernels;
  return [](const Call& call, const step& on) {
    const int outputs = on.batch.outputs;
    const batch_rows all{on.batch, {call.logits.template row<float>(0), outputs, call.logits.width}};
    const int together = on.batch.has_rules ? Call::scratch_rows : outputs;
    for (int first = 0; first < outputs; first += together)
      launch_draws<256, 8>(call, all.from(first, std::min(together, outputs - first)), *on.queue);
    if (on.batch.has_logprobs)
      on.queue->launch(logprobs_kernel<float, batch_rows>, team_for_each_row(outputs), all.raw, all);
  };
}

}  // namespace stagecraft
