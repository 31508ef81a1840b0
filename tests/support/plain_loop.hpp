#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "stagecraft/engine/request.hpp"
#include "stagecraft/kernels/native/sampler.hpp"

/// What a request must give, worked out one token at a time with no engine, cache or batch.
namespace stagecraft::test {

struct plain_loop {
  std::function<std::vector<float>(std::span<const token_id>)> logits_after;
  std::vector<token_id> end_tokens;
  int context = 0;

  static std::vector<double> log_softmax(const std::vector<float>& logits) {
    double total = 0;
    for (const float logit : logits) total += std::exp(double{logit});
    std::vector<double> result(logits.size());
    std::ranges::transform(logits, result.begin(), [&](float logit) { return logit - std::log(total); });
    return result;
  }

  [[nodiscard]] bool stops(token_id token, const generate_options& options) const {
    return std::ranges::count(options.stop_token_ids, token) +
               (options.ignore_eos ? 0 : std::ranges::count(end_tokens, token)) >
           0;
  }

  [[nodiscard]] completion sample(const std::vector<token_id>& prompt, const generate_options& options,
                                  int index = 0) const {
    completion made;
    std::vector<token_id> text = prompt;
    const auto place = options.format ? options.format->start() : nullptr;
    while (std::ssize(made.token_ids) < options.max_tokens && std::ssize(text) < context) {
      std::vector<float> logits = logits_after(text);
      for (const auto& [token, value] : options.biases) logits[token] += value;
      for (token_id token = 0; token < std::ssize(logits); ++token) {
        float& logit = logits[token];
        if (std::ranges::count(text, token) > 0)
          logit = logit > 0 ? logit / options.repetition_penalty : logit * options.repetition_penalty;
        if (const auto times = static_cast<float>(std::ranges::count(made.token_ids, token)); times > 0)
          logit = std::fma(-options.frequency_penalty, times, logit) - options.presence_penalty;
        if (is_forbidden(token, text, options) ||
            (place && (place->allowed()[token / 32] >> (token % 32) & 1U) == 0) ||
            (std::ssize(made.token_ids) < options.min_tokens && stops(token, options)))
          logit = -INFINITY;
      }
      if (options.processor) options.processor(made.token_ids, logits);
      const sampling_settings settings{options.temperature, options.seed.value_or(0) + index, options.top_k,
                                       options.top_p, options.min_p};
      text.push_back(made.token_ids.emplace_back(
          native_kernels::draw(logits, {settings, static_cast<int>(text.size()) - 1})));
      if (!stops(text.back(), options) && !(place && place->take(text.back()))) continue;
      made.finish = finish_reason::stop;
      break;
    }
    return made;
  }

  /// The best `n` of a beam search, by the rules in docs/engine.md.
  [[nodiscard]] std::vector<completion> search(const std::vector<token_id>& prompt,
                                               const generate_options& options) const {
    const std::size_t width = options.beam_width;
    const int most = std::min(options.max_tokens, context - static_cast<int>(prompt.size()));
    const auto keep_best = [](std::vector<completion>& all, std::size_t count) {
      std::ranges::stable_sort(all, std::greater<>(), &completion::score);
      all.resize(std::min(all.size(), count));
    };
    std::vector<completion> live(1);
    std::vector<completion> finished;
    for (int length = 1; !live.empty(); ++length) {
      std::vector<completion> candidates;
      for (const completion& beam : live) {
        std::vector<token_id> text = prompt;
        text.insert(text.end(), beam.token_ids.begin(), beam.token_ids.end());
        const std::vector<double> logprobs = log_softmax(logits_after(text));
        for (token_id token = 0; token < std::ssize(logprobs); ++token) {
          candidates.emplace_back(beam).token_ids.push_back(token);
          candidates.back().score += logprobs[token];
        }
      }
      keep_best(candidates, 2 * width);
      live.clear();
      const double divisor = std::pow(length, options.length_penalty);
      for (std::size_t rank = 0; rank < candidates.size(); ++rank) {
        completion& next = candidates[rank];
        if (stops(next.token_ids.back(), options)) next.finish = finish_reason::stop;
        if (next.finish != finish_reason::stop && length < most) {
          live.push_back(next);
        } else if (rank < width) {
          finished.emplace_back(next).score /= divisor;
        }
      }
      keep_best(live, width);
      keep_best(finished, width);
      if (!live.empty() && finished.size() == width && live[0].score / divisor <= finished.back().score)
        break;
    }
    keep_best(finished, options.n);
    return finished;
  }

  [[nodiscard]] std::vector<completion> run(const std::vector<token_id>& prompt,
                                            const generate_options& options) const {
    if (options.beam_width > 0) return search(prompt, options);
    std::vector<completion> samples(options.n);
    for (int i = 0; i < options.n; ++i) samples[i] = sample(prompt, options, i);
    return samples;
  }

 private:
  static bool is_forbidden(token_id token, std::vector<token_id> text, const generate_options& options) {
    text.push_back(token);
    const auto is_completed = [&](const std::vector<token_id>& word) {
      return word.size() <= text.size() && std::ranges::equal(word, std::span(text).last(word.size()));
    };
    return std::ranges::any_of(options.bad_words, is_completed) ||
           (!options.allowed_token_ids.empty() && std::ranges::count(options.allowed_token_ids, token) == 0);
  }
};

inline bool same_tokens(const std::vector<completion>& a, const std::vector<completion>& b) {
  return std::ranges::equal(a, b, [](const completion& x, const completion& y) {
    return x.token_ids == y.token_ids && x.finish == y.finish;
  });
}

}  // namespace stagecraft::test
