#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/cuda/logit_share.cuh"

namespace stagecraft::cuda_kernels {

/// A team writes the log-probabilities of a row's drawn tokens, and takes its best tokens one by one.
template <class T>
__global__ STAGECRAFT_TEAM_BOUNDS(sampler_tuning) void logprobs_kernel(
    const __grid_constant__ sampling_call<T> call) {
  __shared__ row_team::storage shared;
  let_next_kernel_start();
  if (row_team::is_spare()) return;
  row_team team(shared);
  wait_for_inputs();

  const std::int64_t row = row_team::index();
  const T* logits = call.logits.row(row_team::index());
  logit_share<T> share(logits, call.logits.vocabulary);
  const row_extent extent = share.measure(team, call.top_count);
  const bool usable = extent.largest > -INFINITY;
  const token_mass mass(extent.largest, 1);
  token_mass::units total = 0;
  if (usable) share.for_all([&](float logit, token_id /*token*/) { total += mass.of_any(logit); });
  total = team.sum(total);
  const auto describe = [&](token_id token) {
    return usable && token != no_token
               ? token_logprob{token, mass.logprob(static_cast<float>(logits[token]), total)}
               : token_logprob{};
  };
  if (call.logprobs != nullptr) {
    for (auto i = (row * call.samples) + row_team::member(); i < (row + 1) * call.samples;
         i += row_team::threads)
      call.logprobs[i] = describe(call.tokens[i]).logprob;
  }

  // Only the thread whose offer was taken looks for another.
  ranked_token::bits taken = ~ranked_token::bits{0};
  ranked_token::bits offer = taken;
  for (int i = 0; i < call.top_count; ++i) {
    if (offer == taken) {
      offer = 0;
      share.for_each_from(extent.bound, [&](float logit, token_id token) {
        const ranked_token::bits rank = ranked_token::make(logit, token);
        if (rank < taken) offer = max(offer, rank);
      });
    }
    taken = team.largest(offer);
    if (row_team::member() == 0)
      call.top[(row * call.top_count) + i] = describe(ranked_token::token_of(taken));
  }
}

}  // namespace stagecraft::cuda_kernels
