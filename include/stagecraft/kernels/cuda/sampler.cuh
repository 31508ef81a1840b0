#pragma once

#include <concepts>
#include <cstdint>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/cuda/adjust_logits.cuh"
#include "stagecraft/kernels/cuda/draw.cuh"
#include "stagecraft/kernels/cuda/host_processor.cuh"
#include "stagecraft/kernels/cuda/logprobs.cuh"

/// The sampler, on a caller's buffers and stream. Logits are `float`, `__half` or `__nv_bfloat16`. A call
/// allocates nothing and does not wait, so a graph can capture it.
namespace stagecraft::cuda_kernels {

/// Requests and results in plain arrays, for `draw_kernel`.
struct array_rows {
  const sampling_request* requests;
  token_id* tokens;
  int samples_each;

  [[nodiscard]] __device__ sampling_request request(int row) const { return requests[row]; }
  [[nodiscard]] __device__ int samples() const { return samples_each; }
  __device__ void publish(int row, int sample, token_id token) const {
    tokens[(static_cast<std::int64_t>(row) * samples_each) + sample] = token;
  }
};

/// Draws from `logits`, which are the call's own or its adjusted ones, and then finds log-probabilities.
template <class T, class Drawn>
void launch_results(launcher& queue, const sampling_call<T>& call, const logits_view<Drawn>& logits) {
  launch_draw(queue, logits, array_rows{call.requests, call.tokens, call.samples});
  if (call.wants_logprobs()) queue.launch(logprobs_kernel<T>, team_for_each_row(logits.rows), call);
}

/// Draws tokens from each row of logits. `processor` is copied to the device.
template <class T, logit_processor Processor = no_processor>
void sample_tokens(const sampling_call<T>& call, cudaStream_t stream, const Processor& processor = {}) {
  const bool adjusts = call.rules != nullptr || !std::same_as<Processor, no_processor>;
  call.check(adjusts);
  if (call.logits.rows == 0) return;
  launcher queue(stream, chaining::on);
  if (!adjusts) return launch_results(queue, call, call.logits);
  launch_adjust_logits(queue, call, processor);
  launch_results(queue, call, call.adjusted());
}

/// The same, with a trip to the host after the rules.
template <class T>
void sample_tokens(const sampling_call<T>& call, cudaStream_t stream, host_processor& processor) {
  call.check(true);
  if (call.logits.rows == 0) return;
  launcher queue(stream, chaining::on);
  launch_adjust_logits(queue, call, no_processor{});
  processor.enqueue(call.scratch, call.logits.rows, call.logits.vocabulary, stream);
  queue.break_chain();
  launch_results(queue, call, call.adjusted());
}

}  // namespace stagecraft::cuda_kernels
