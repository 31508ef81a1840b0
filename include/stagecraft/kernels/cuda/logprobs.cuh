#pragma once

#include <cmath>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/cuda/logit_share.cuh"

namespace stagecraft::cuda_kernels {

/// A team writes the log-probabilities of a row's drawn tokens, and takes its best tokens one by one. `Rows`
/// has `top_count(row)`, which is negative to skip it, `top(row)` and `score(row, describe)`.
template <class T, class Rows>
__global__ STAGECRAFT_TEAM_BOUNDS(sampler_tuning) void logprobs_kernel(
    const __grid_constant__ logits_view<T> given, const __grid_constant__ Rows rows) {
  __shared__ row_team::storage shared;
  let_next_kernel_start();
  if (row_team::is_spare()) return;
  const int row = row_team::index();
  row_team team(shared);
  wait_for_inputs();

  const int top_count = rows.top_count(row);
  if (top_count < 0) return;
  const T* logits = given.row(row);
  logit_share<T> share(logits, given.vocabulary);
  const row_extent extent = share.measure(team, top_count);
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
  rows.score(row, describe);

  // Only the thread whose offer was taken looks for another.
  ranked_token::bits taken = ~ranked_token::bits{0};
  ranked_token::bits offer = taken;
  for (int i = 0; i < top_count; ++i) {
    if (offer == taken) {
      offer = 0;
      share.for_each_from(extent.bound, [&](float logit, token_id token) {
        const ranked_token::bits rank = ranked_token::make(logit, token);
        if (rank < taken) offer = max(offer, rank);
      });
    }
    taken = team.largest(offer);
    if (row_team::member() == 0) rows.top(row)[i] = describe(ranked_token::token_of(taken));
  }
}

}  // namespace stagecraft::cuda_kernels
