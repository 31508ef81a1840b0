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

/// Requests and results in plain arrays, as the sampler's kernels reach them.
struct array_rows {
  const sampling_request* requests;
  const logit_rules* all_rules;
  token_id* tokens;
  float* logprobs;
  token_logprob* best;
  int samples_each;
  int best_each;

  template <class T>
  explicit array_rows(const sampling_call<T>& call)
      : requests(call.requests),
        all_rules(call.rules),
        tokens(call.tokens),
        logprobs(call.logprobs),
        best(call.top),
        samples_each(call.samples),
        best_each(call.top_count) {}

  [[nodiscard]] __device__ sampling_request request(int row) const { return requests[row]; }
  [[nodiscard]] __device__ logit_rules rules(int row) const {
    return all_rules != nullptr ? all_rules[row] : logit_rules{};
  }
  __device__ static token_id past_token(int /*row*/, const logit_rules& rules, int position) {
    return position < rules.prompt.size ? rules.prompt.data[position]
                                        : rules.output.data[position - rules.prompt.size];
  }

  [[nodiscard]] __device__ int samples() const { return samples_each; }
  __device__ void publish(std::int64_t row, int sample, token_id token) const {
    tokens[(row * samples_each) + sample] = token;
  }

  [[nodiscard]] __device__ int top_count(int /*row*/) const { return best_each; }
  [[nodiscard]] __device__ token_logprob* top(std::int64_t row) const { return best + (row * best_each); }
  __device__ void score(std::int64_t row, auto describe) const {
    if (logprobs == nullptr) return;
    for (auto i = (row * samples_each) + row_team::member(); i < (row + 1) * samples_each;
         i += row_team::threads)
      logprobs[i] = describe(tokens[i]).logprob;
  }
};

/// Draws from `logits`, which are the call's own or its adjusted ones, and then finds log-probabilities.
template <class T, class Drawn>
void launch_results(launcher& queue, const sampling_call<T>& call, const logits_view<Drawn>& logits) {
  launch_draw(queue, logits, array_rows(call));
  if (call.wants_logprobs())
    queue.launch(logprobs_kernel<T, array_rows>, team_for_each_row(logits.rows), call.logits,
                 array_rows(call));
}

/// Draws tokens from each row of logits. `processor` is copied to the device.
template <class T, logit_processor Processor = no_processor>
void sample_tokens(const sampling_call<T>& call, cudaStream_t stream, const Processor& processor = {}) {
  const bool adjusts = call.rules != nullptr || !std::same_as<Processor, no_processor>;
  call.check(adjusts);
  if (call.logits.rows == 0) return;
  launcher queue(stream, chaining::on);
  if (!adjusts) return launch_results(queue, call, call.logits);
  launch_adjust_logits(queue, call.logits, call.scratch, array_rows(call), processor);
  launch_results(queue, call, call.adjusted());
}

/// The same, with a trip to the host after the rules.
template <class T>
void sample_tokens(const sampling_call<T>& call, cudaStream_t stream, host_processor& processor) {
  call.check(true);
  if (call.logits.rows == 0) return;
  launcher queue(stream, chaining::on);
  launch_adjust_logits(queue, call.logits, call.scratch, array_rows(call), no_processor{});
  processor.enqueue(call.scratch, call.logits.rows, call.logits.vocabulary, stream);
  queue.break_chain();
  launch_results(queue, call, call.adjusted());
}

}  // namespace stagecraft::cuda_kernels
