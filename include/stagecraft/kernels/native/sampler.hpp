#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <functional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "stagecraft/kernels/common/sampling_calls.hpp"

/// The plain twin of kernels/cuda/sampler.cuh.
namespace stagecraft::native_kernels {

/// NaN if any logit is.
inline float largest_of(std::span<const float> logits) {
  float largest = -INFINITY;
  for (const float logit : logits) {
    if (std::isnan(logit)) return logit;
    largest = std::max(largest, logit);
  }
  return largest;
}

inline float kth_largest(std::span<const float> logits, int k) {
  std::vector<float> best(k);
  std::ranges::partial_sort_copy(logits, best, std::greater<>());
  return best.back();
}

/// The token with the best score among those ranked at `floor` or above.
inline token_id best_from(std::span<const float> logits, ranked_token::bits floor, const noisy_score& score) {
  ranked_token::bits best = 0;
  for (token_id token = 0; token < std::ssize(logits); ++token) {
    if (ranked_token::make(logits[token], token) >= floor)
      best = std::max(best, ranked_token::make(score(logits[token], token), token));
  }
  return ranked_token::token_of(best);
}

inline token_mass::units mass_from(std::span<const float> logits, ranked_token::bits floor,
                                   const token_mass& mass) {
  token_mass::units sum = 0;
  for (token_id token = 0; token < std::ssize(logits); ++token) {
    if (ranked_token::make(logits[token], token) >= floor) sum += mass.of_any(logits[token]);
  }
  return sum;
}

/// What a draw asks of a row. The `cpu` back end has a faster form.
struct logit_row {
  std::span<const float> logits;

  [[nodiscard]] float largest() const { return largest_of(logits); }
  [[nodiscard]] float kth_largest(int k) const { return native_kernels::kth_largest(logits, k); }
  [[nodiscard]] token_id best_from(ranked_token::bits floor, const noisy_score& score) const {
    return native_kernels::best_from(logits, floor, score);
  }
  [[nodiscard]] token_mass::units mass_from(ranked_token::bits floor, const token_mass& mass) const {
    return native_kernels::mass_from(logits, floor, mass);
  }
};

token_id draw_from(const auto& row, const sampling_request& request, int sample = 0) {
  const std::span<const float> logits = row.logits;
  const sampling_settings& settings = request.settings;
  const noisy_score score = request.score(sample);
  if (!settings.has_filters()) return row.best_from(0, score);
  const float largest = row.largest();
  if (!std::isfinite(largest)) return row.best_from(0, score);

  const token_mass mass(largest, settings.temperature);
  const bool has_top_k = settings.top_k > 0 && settings.top_k < std::ssize(logits);
  const auto top_k_floor = has_top_k ? ranked_token::least_with(row.kth_largest(settings.top_k)) : 0;
  const auto floor = std::max(top_k_floor, ranked_token::least_with(mass.logit_at(settings.min_p)));
  token_id token = row.best_from(floor, score);
  if (settings.top_p >= 1) return token;
  const auto nucleus = token_mass::nucleus(settings.top_p, row.mass_from(top_k_floor, mass));
  while (token != no_token) {
    const ranked_token::bits above = ranked_token::make(logits[token], token) + 1;
    if (row.mass_from(above, mass) < nucleus) break;
    token = row.best_from(above, score);
  }
  return token;
}

inline token_id draw(std::span<const float> logits, const sampling_request& request, int sample = 0) {
  return draw_from(logit_row{logits}, request, sample);
}

inline void apply_rules(const logit_rules& rules, std::span<float> logits) {
  std::vector<token_record> records(logits.size());
  const auto known = [&](token_id token) { return token >= 0 && token < std::ssize(logits); };
  for (const auto& [token, value] : std::span(rules.biases.data, rules.biases.size)) {
    if (known(token)) records[token].bias = value;
  }
  for (const token_id token : std::span(rules.prompt.data, rules.prompt.size)) {
    if (known(token)) records[token].in_prompt = true;
  }
  for (const token_id token : std::span(rules.output.data, rules.output.size)) {
    if (known(token)) ++records[token].times_output;
  }
  for (token_id token = 0; token < std::ssize(logits); ++token)
    logits[token] = rules.apply(logits[token], token, records[token]);
}

/// Gives the log-probabilities of one row's tokens.
class log_softmax {
 public:
  explicit log_softmax(std::span<const float> logits) : log_softmax(logit_row{logits}) {}
  explicit log_softmax(const auto& row)
    requires requires { row.logits; }
      : logits_(row.logits),
        largest_(row.largest()),
        total_(largest_ > -INFINITY ? row.mass_from(0, mass_) : 0) {}

  token_logprob operator()(token_id token) const {
    if (!(largest_ > -INFINITY) || token == no_token) return {};
    return {token, mass_.logprob(logits_[token], total_)};
  }

  void list_best(std::span<token_logprob> top) const {
    std::vector<ranked_token::bits> best(top.size() + 1);  // In order, with a spare place at the end.
    for (token_id token = 0; token < std::ssize(logits_) && !top.empty(); ++token) {
      best.back() = ranked_token::make(logits_[token], token);
      for (std::size_t i = top.size(); i > 0 && best[i] > best[i - 1]; --i) std::swap(best[i], best[i - 1]);
    }
    for (std::size_t i = 0; i < top.size(); ++i) top[i] = (*this)(ranked_token::token_of(best[i]));
  }

 private:
  std::span<const float> logits_;
  float largest_;
  token_mass mass_{largest_, 1};
  token_mass::units total_;
};

/// The log-probabilities of a row's drawn tokens, and its best ones.
template <class T>
void write_logprobs(const sampling_call<T>& call, std::size_t row, std::span<const float> logits) {
  const log_softmax describe(logits);
  if (call.logprobs != nullptr) {
    for (std::size_t i = row * call.samples; i < (row + 1) * call.samples; ++i)
      call.logprobs[i] = describe(call.tokens[i]).logprob;
  }
  describe.list_best({call.top + (row * call.top_count), static_cast<std::size_t>(call.top_count)});
}

/// Draws tokens from each row of logits, on the calling thread.
template <class T, class Processor = no_processor>
  requires logit_processor<std::remove_cvref_t<Processor>> || row_processor<Processor>
void sample_tokens(const sampling_call<T>& call, Processor&& processor = {}) {
  const bool adjusts = call.rules != nullptr || !std::same_as<std::remove_cvref_t<Processor>, no_processor>;
  call.check(adjusts);
  const std::size_t vocabulary = call.logits.vocabulary;
  for (int row = 0; row < call.logits.rows; ++row) {
    const sampling_request& request = call.requests[row];
    const std::vector<float> given(call.logits.row(row), call.logits.row(row) + vocabulary);
    std::span<const float> logits = given;
    if (adjusts) {
      const std::span<float> adjusted(call.scratch + (row * vocabulary), vocabulary);
      const logit_rules rules = call.rules != nullptr ? call.rules[row] : logit_rules{};
      std::ranges::copy(given, adjusted.begin());
      apply_rules(rules, adjusted);
      if constexpr (row_processor<Processor>) {
        processor(row, adjusted);
      } else {
        for (token_id token = 0; token < call.logits.vocabulary; ++token)
          adjusted[token] =
              processor(adjusted[token], logit_site{row, token, request.position, rules.output});
      }
      logits = adjusted;
    }
    for (int sample = 0; sample < call.samples; ++sample)
      call.tokens[(static_cast<std::size_t>(row) * call.samples) + sample] = draw(logits, request, sample);
    if (call.wants_logprobs()) write_logprobs(call, row, given);
  }
}

/// One output of a model's `sample` op. `make_row(logits)` gives a `logit_row` or its like.
void sample_output(const sample_call& call, const batch_view& batch, int output, const auto& make_row) {
  const output_request& request = batch.requests[output];
  const int position = batch.positions[request.token];
  const std::size_t vocabulary = call.logits.width;
  const std::span<const float> raw(call.logits.row<float>(output), vocabulary);
  std::span<const float> logits = raw;
  std::vector<float> adjusted;
  if (batch.has_rules && !batch.rules[output].is_neutral()) {
    logit_rules rules = batch.rules[output];
    std::vector<token_id> past(rules.prompt.size + rules.output.size);
    for (int i = 0; i < std::ssize(past); ++i) past[i] = batch.past_token(output, i);
    rules.prompt.data = past.data();
    rules.output.data = past.data() + rules.prompt.size;
    adjusted.assign(raw.begin(), raw.end());
    apply_rules(rules, adjusted);
    logits = adjusted;
  }
  token_id token = draw_from(make_row(logits), {request.sampling, position});
  if (token != no_token && raw[token] == INFINITY) token = no_token;
  batch.publish(output, token);
  if (request.logprobs < 0) return;
  const log_softmax describe(make_row(raw));
  batch.results[output].logprob = describe(request.target == no_token ? token : request.target).logprob;
  describe.list_best(
      {batch.top + (std::ptrdiff_t{output} * most_top_logprobs), static_cast<std::size_t>(request.logprobs)});
}

}  // namespace stagecraft::native_kernels
