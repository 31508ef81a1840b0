#pragma once

#include <cstdint>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/thread.cuh"

namespace stagecraft::cuda_kernels {

/// Writes the logits to the scratch, after the rules and the processor. The grid is (rows, tiles). A block
/// reads the row's lists whole, and records in shared memory what they say of its tile.
/// `Rows` has `request(row)`, `rules(row)` and `past_token(row, rules, position)`.
template <int Threads, int Together, class T, class Rows, class Processor>
__global__ __launch_bounds__(Threads) void adjust_logits_kernel(const __grid_constant__ logits_view<T> given,
                                                                float* scratch,
                                                                const __grid_constant__ Rows rows,
                                                                const Processor processor) {
  constexpr unsigned tile = Threads * Together;
  constexpr unsigned in_prompt = 1U << 31U;
  __shared__ unsigned uses[tile];  // The times in the output, and the bit `in_prompt`.
  __shared__ int bias_entry[tile];
  let_next_kernel_start();
  for (unsigned i = thread_index(); i < tile; i += Threads) {
    uses[i] = 0;
    bias_entry[i] = -1;
  }
  __syncthreads();
  wait_for_inputs();

  const int row = static_cast<int>(blockIdx.x);
  const int vocabulary = given.vocabulary;
  const unsigned first = blockIdx.y * tile;
  float logits[Together];
#pragma unroll
  for (int i = 0; i < Together; ++i) {
    const auto token = static_cast<token_id>(first + thread_index() + (i * Threads));
    logits[i] = static_cast<float>(given.row(row)[min(token, vocabulary - 1)]);
  }
  const logit_rules rules = rows.rules(row);
  const int position = rows.request(row).position;
  for (int i = thread_index(); i < rules.prompt.size + rules.output.size; i += Threads) {
    const unsigned at = rows.past_token(row, rules, i) - first;
    if (at < tile) i < rules.prompt.size ? atomicOr(&uses[at], in_prompt) : atomicAdd(&uses[at], 1);
  }
  for (int i = thread_index(); i < rules.biases.size; i += Threads) {
    if (const unsigned at = rules.biases.data[i].token - first; at < tile) atomicMax(&bias_entry[at], i);
  }
  __syncthreads();

  float* adjusted = scratch + (static_cast<std::int64_t>(row) * vocabulary);
#pragma unroll
  for (int i = 0; i < Together; ++i) {
    const int at = thread_index() + (i * Threads);
    const auto token = static_cast<token_id>(first + at);
    if (token >= vocabulary) break;
    const token_record record{bias_entry[at] < 0 ? 0 : rules.biases.data[bias_entry[at]].value,
                              (uses[at] & in_prompt) != 0, static_cast<int>(uses[at] & ~in_prompt)};
    adjusted[token] =
        processor(rules.apply(logits[i], token, record), logit_site{row, token, position, rules.output});
  }
}

template <class T, class Rows, class Processor>
void launch_adjust_logits(launcher& queue, const logits_view<T>& logits, float* scratch, const Rows& rows,
                          const Processor& processor) {
  constexpr int threads = 256;
  constexpr int together = 16;
  queue.launch(adjust_logits_kernel<threads, together, T, Rows, Processor>,
               {dim3(logits.rows, ceil_div(logits.vocabulary, threads * together)), threads}, logits, scratch,
               rows, processor);
}

}  // namespace stagecraft::cuda_kernels
