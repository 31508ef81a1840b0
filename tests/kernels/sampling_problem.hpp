#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <random>
#include <vector>

#include "stagecraft/kernels/native/sampler.hpp"

/// Sampling problems in host memory, which any back end can be given.
namespace stagecraft::test {

struct sampling_row {
  std::vector<float> logits = {};
  sampling_settings settings = {};
  int position = 0;
  std::vector<token_id> prompt = {};
  std::vector<token_id> output = {};
  std::vector<logit_bias> biases = {};
  float repetition = 1;
  float frequency = 0;
  float presence = 0;
  std::vector<token_id> banned = {};

  [[nodiscard]] bool has_rules() const {
    return !(prompt.empty() && output.empty() && biases.empty() && banned.empty());
  }
};

struct sampling_problem {
  std::vector<sampling_row> rows = {};
  int samples = 1;
  int top_count = 0;
  int padding = 0;  ///< NaNs after each row.
};

struct sampling_outcome {
  std::vector<token_id> tokens;
  std::vector<float> logprobs;  ///< Only with a `top_count`.
  std::vector<token_id> top_tokens;
  std::vector<float> top_logprobs;
};

/// A problem in a back end's memory.
template <class Backend, class T = float>
class placed_problem {
 public:
  explicit placed_problem(const sampling_problem& problem) {
    const auto rows = static_cast<int>(problem.rows.size());
    const auto vocabulary = static_cast<int>(problem.rows[0].logits.size());
    std::vector<T> logits;
    std::vector<sampling_request> requests;
    std::vector<logit_rules> rules;
    for (const sampling_row& row : problem.rows) {
      logits.insert(logits.end(), row.logits.begin(), row.logits.end());
      logits.insert(logits.end(), problem.padding, static_cast<T>(NAN));
      requests.push_back({row.settings, row.position});
      std::vector<std::uint32_t> allowed(row.banned.empty() ? 0 : ceil_div(vocabulary, 32), ~0U);
      for (const token_id token : row.banned) allowed[token / 32] &= ~(1U << (token % 32));
      rules.push_back({list(row.prompt), list(row.output), list(row.biases), row.repetition, row.frequency,
                       row.presence, put(allowed)});
    }
    const std::size_t draws = problem.rows.size() * problem.samples;
    call = {{put(logits), rows, vocabulary, vocabulary + problem.padding},
            put(requests),
            put(std::vector<token_id>(draws, unwritten)),
            problem.samples,
            std::ranges::any_of(problem.rows, &sampling_row::has_rules) ? put(rules) : nullptr,
            put(std::vector<float>(problem.rows.size() * vocabulary, NAN)),
            put(std::vector<float>(problem.top_count > 0 ? draws : 0, NAN)),
            put(std::vector<token_logprob>(problem.rows.size() * problem.top_count, {unwritten, NAN})),
            problem.top_count};
  }

  [[nodiscard]] sampling_outcome outcome() const {
    const int draws = call.logits.rows * call.samples;
    sampling_outcome result{Backend::read(call.tokens, draws),
                            Backend::read(call.logprobs, call.top_count > 0 ? draws : 0),
                            {},
                            {}};
    for (const auto& [token, logprob] : Backend::read(call.top, call.logits.rows * call.top_count)) {
      result.top_tokens.push_back(token);
      result.top_logprobs.push_back(logprob);
    }
    return result;
  }

  sampling_call<T> call;

 private:
  static constexpr token_id unwritten = -99;

  template <class Element>
  Element* put(const std::vector<Element>& values) {
    return values.empty() ? nullptr : static_cast<Element*>(owned_.emplace_back(Backend::copy(values)).get());
  }
  template <class Element>
  list_view<Element> list(const std::vector<Element>& values) {
    return {put(values), static_cast<int>(values.size())};
  }

  std::vector<std::shared_ptr<void>> owned_;
};

struct native_sampler {
  static bool available() { return true; }

  template <class T>
  static std::shared_ptr<void> copy(const std::vector<T>& values) {
    const auto owner = std::make_shared<std::vector<T>>(values);
    return {owner, owner->data()};
  }
  template <class T>
  static std::vector<T> read(const T* values, int count) {
    return {values, values + count};
  }
  template <class T>
  static void run(const sampling_call<T>& call, const auto&... processor) {
    native_kernels::sample_tokens(call, processor...);
  }
};

template <class Backend, class T = float>
sampling_outcome solve(const sampling_problem& problem, const auto&... processor) {
  const placed_problem<Backend, T> placed(problem);
  Backend::run(placed.call, processor...);
  return placed.outcome();
}

inline std::vector<float> normal_logits(int vocabulary, float deviation, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> logits(vocabulary);
  for (float& logit : logits) logit = normal(random);
  return logits;
}

/// Logits from flat to peaked, some with many ties or mostly masked, under any mix of settings.
inline sampling_row random_row(int vocabulary, bool with_rules, std::mt19937_64& random) {
  const auto pick = [&]<class T>(std::initializer_list<T> choices) {
    return choices.begin()[random() % choices.size()];
  };
  const auto token = [&] { return static_cast<token_id>(random() % vocabulary); };
  const float deviation = pick({0.0F, 0.01F, 1.0F, 3.0F, 3.0F, 10.0F});
  const float offset = pick({0.0F, 0.0F, -40.0F, 15.0F});
  const float grain = pick({0.0F, 0.0F, 0.0625F, 1.0F});
  const unsigned masked_percent = pick({0U, 0U, 0U, 50U, 99U});
  sampling_row row{normal_logits(vocabulary, 1, random())};
  for (float& logit : row.logits) {
    logit = (logit * deviation) + offset;
    if (grain > 0) logit = std::round(logit / grain) * grain;
    if (random() % 100 < masked_percent) logit = -INFINITY;
  }
  row.settings = {pick({0.0F, 0.1F, 0.7F, 1.0F, 1.0F, 1.5F, 50.0F}), random(),
                  pick({0, 0, 0, -1, 1, 2, 7, 50, 129, 1000, 5000, vocabulary - 1, vocabulary, 1 << 30}),
                  pick({1.0F, 1.0F, 1e-9F, 0.001F, 0.13F, 0.51F, 0.901F, 0.9991F}),
                  pick({0.0F, 0.0F, 0.0F, 0.001F, 0.3F, 1.0F})};
  row.position = static_cast<int>(random() % 100000);
  if (!with_rules) return row;
  const auto best = static_cast<token_id>(std::ranges::max_element(row.logits) - row.logits.begin());
  for (int i = pick({0, 3, 700}); i > 0; --i) row.prompt.push_back(pick({token(), token(), best}));
  for (int i = pick({0, 3, 700}); i > 0; --i) row.output.push_back(pick({token(), token(), best}));
  for (int i = pick({0, 3, 300}); i > 0; --i) row.biases.push_back({token(), pick({-100.0F, 0.5F, 8.0F})});
  for (int i = pick({0, 1, vocabulary / 2}); i > 0; --i) row.banned.push_back(pick({token(), token(), best}));
  row.repetition = pick({1.0F, 0.5F, 1.25F});
  row.frequency = pick({0.0F, -0.03125F, 0.5F});
  row.presence = pick({0.0F, -1.0F, 2.0F});
  return row;
}

inline sampling_problem random_problem(int rows, int vocabulary, int samples, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  sampling_problem problem{.samples = samples, .top_count = 6, .padding = static_cast<int>(seed % 3)};
  for (int i = 0; i < rows; ++i) problem.rows.push_back(random_row(vocabulary, seed % 2 == 1, random));
  return problem;
}

}  // namespace stagecraft::test
