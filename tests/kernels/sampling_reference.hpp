#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "kernels/sampling_problem.hpp"

/// The rules of sampling, by a full sort and with probabilities in double precision. It shares only the
/// random numbers with the kernels.
namespace stagecraft::test {

inline std::vector<float> reference_logits(const sampling_row& row) {
  std::vector<float> logits = row.logits;
  std::map<token_id, float> biases;
  for (const auto& [token, value] : row.biases) biases[token] = value;
  for (const auto& [token, value] : biases) logits[token] += value;
  std::set<token_id> seen(row.prompt.begin(), row.prompt.end());
  seen.insert(row.output.begin(), row.output.end());
  for (const token_id token : seen)
    logits[token] = logits[token] < 0 ? logits[token] * row.repetition : logits[token] / row.repetition;
  for (const token_id token : std::set(row.output.begin(), row.output.end())) {
    logits[token] -= row.frequency * static_cast<float>(std::ranges::count(row.output, token));
    logits[token] -= row.presence;
  }
  for (const token_id token : row.banned) logits[token] = -INFINITY;
  return logits;
}

/// The tokens above minus infinity, the best first.
inline std::vector<token_id> sorted_tokens(const std::vector<float>& logits) {
  std::vector<token_id> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](token_id token) { return logits[token] == -INFINITY; });
  std::ranges::stable_sort(order, [&](token_id a, token_id b) { return logits[a] > logits[b]; });
  return order;
}

/// The probability of each token that can be drawn.
inline std::map<token_id, double> reference_distribution(const sampling_row& row) {
  const auto [temperature, seed, top_k, top_p, min_p] = row.settings;
  const std::vector<float> logits = reference_logits(row);
  std::vector<token_id> kept = sorted_tokens(logits);
  if (kept.empty()) return {};
  if (temperature == 0) return {{kept[0], 1.0}};
  const double largest = logits[kept[0]];
  const auto weight = [&, t = temperature](token_id token) {
    return std::exp((logits[token] - largest) / t);
  };
  const auto total = [&] {
    return std::accumulate(kept.begin(), kept.end(), 0.0,
                           [&](double sum, token_id t) { return sum + weight(t); });
  };
  if (top_k > 0 && top_k < std::ssize(kept)) {
    while (logits[kept.back()] < logits[kept[top_k - 1]]) kept.pop_back();
  }
  if (top_p < 1) {
    const double droppable = (1.0 - top_p) * total();
    double running = 0;
    while (kept.size() > 1 && (running += weight(kept.back())) <= droppable) kept.pop_back();
  }
  while (weight(kept.back()) < min_p) kept.pop_back();
  std::map<token_id, double> probabilities;
  const double sum = total();
  for (const token_id token : kept) probabilities[token] = weight(token) / sum;
  return probabilities;
}

inline sampling_outcome reference_outcome(const sampling_problem& problem) {
  sampling_outcome outcome;
  for (const sampling_row& row : problem.rows) {
    const std::vector<token_id> order = sorted_tokens(row.logits);
    double total = 0;
    for (const token_id token : order) total += std::exp(double{row.logits[token]} - row.logits[order[0]]);
    const auto logprob = [&](token_id token) {
      if (token == no_token) return -INFINITY;
      return static_cast<float>(double{row.logits[token]} - row.logits[order[0]] - std::log(total));
    };
    const std::vector<float> logits = reference_logits(row);
    const std::map<token_id, double> kept = reference_distribution(row);
    for (int sample = 0; sample < problem.samples; ++sample) {
      const noisy_score score({row.settings.temperature, row.settings.seed + sample}, row.position);
      token_id best = no_token;
      for (const auto& [token, probability] : kept) {
        if (best == no_token || score(logits[token], token) > score(logits[best], best)) best = token;
      }
      outcome.tokens.push_back(best);
      outcome.logprobs.push_back(logprob(best));
    }
    for (int i = 0; i < problem.top_count; ++i) {
      outcome.top_tokens.push_back(i < std::ssize(order) ? order[i] : no_token);
      outcome.top_logprobs.push_back(logprob(outcome.top_tokens.back()));
    }
  }
  return outcome;
}

}  // namespace stagecraft::test
