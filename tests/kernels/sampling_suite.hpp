#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <map>
#include <set>
#include <vector>

#include "kernels/sampling_problem.hpp"
#include "kernels/sampling_reference.hpp"
#include "support/errors.hpp"

/// What every back end's sampler must do.
namespace stagecraft::test {

/// Log-probabilities here are above -256, where a float's step is 1.5e-5, and each is rounded twice.
inline void expect_same(const sampling_outcome& actual, const sampling_outcome& expected) {
  EXPECT_EQ(actual.tokens, expected.tokens);
  EXPECT_EQ(actual.top_tokens, expected.top_tokens);
  EXPECT_THAT(actual.logprobs, testing::Pointwise(testing::FloatNear(3e-5F), expected.logprobs));
  EXPECT_THAT(actual.top_logprobs, testing::Pointwise(testing::FloatNear(3e-5F), expected.top_logprobs));
}

/// Forces the token `row + position + last output`.
struct force_by_site {
  STAGECRAFT_HOST_DEVICE float operator()(float logit, const logit_site& site) const {
    const token_id last = site.output.size > 0 ? site.output.data[site.output.size - 1] : 0;
    return site.token == site.row + site.position + last ? INFINITY : logit;
  }
};

template <class Backend>
class Sampler : public testing::Test {
 protected:
  void SetUp() override {
    if (!Backend::available()) GTEST_SKIP() << "there is no GPU";
  }

  /// The tokens that come up in many draws.
  static std::set<token_id> drawn(const sampling_row& row, int samples = 300) {
    const std::vector<token_id> tokens = solve<Backend>({{row}, samples}).tokens;
    return {tokens.begin(), tokens.end()};
  }

  static std::vector<sampling_settings> every_method() {
    return {{}, {1}, {3}, {1, 0, 2}, {1, 0, 0, 0.9F}, {1, 0, 0, 1, 0.1F}, {0.5F, 0, 3, 0.5F, 0.1F}};
  }
};

TYPED_TEST_SUITE_P(Sampler);

using token_set = std::set<token_id>;

TYPED_TEST_P(Sampler, FrequenciesFollowTheExactDistribution) {
  constexpr int draws = 20000;
  for (const sampling_settings& settings : std::vector<sampling_settings>{{0.7F, 1},
                                                                          {2, 1 << 20, 30},
                                                                          {1, 2 << 20, 0, 0.8F},
                                                                          {1, 3 << 20, 0, 1, 0.05F},
                                                                          {1.5F, 4 << 20, 60, 0.9F, 0.1F}}) {
    const sampling_row row{normal_logits(150, 1.5F, 7), settings};
    // Half the draws differ by their seed, and half by their position.
    sampling_problem positions{std::vector(draws / 2, row)};
    for (int i = 0; i < draws / 2; ++i) positions.rows[i].position = i + 1;
    std::map<token_id, int> counts;
    for (const token_id token : solve<TypeParam>(positions).tokens) ++counts[token];
    for (const token_id token : solve<TypeParam>({{row}, draws / 2}).tokens) ++counts[token];

    const std::map<token_id, double> exact = reference_distribution(row);
    for (const auto& [token, count] : counts) EXPECT_TRUE(exact.contains(token)) << token;
    // Pearson's statistic, with rare tokens pooled until they expect ten draws.
    double statistic = 0;
    double bins = 0;
    double expected = 0;
    double seen = 0;
    for (const auto& [token, probability] : exact) {
      expected += draws * probability;
      seen += counts[token];
      if (expected < 10) continue;
      statistic += std::pow(seen - expected, 2) / expected;
      ++bins;
      expected = seen = 0;
    }
    ASSERT_GT(bins, 10);
    EXPECT_LT(statistic, bins + (4 * std::sqrt(2 * bins))) << settings.seed;
  }
}

TYPED_TEST_P(Sampler, FiltersCutAtTheExactTokenOfALongRow) {
  for (const sampling_settings& settings : std::vector<sampling_settings>{
           {1, 0, 9}, {1, 0, 0, 0.0005F}, {1, 0, 40, 0.21F}, {1, 0, 0, 1, 0.993F}}) {
    const sampling_row row{normal_logits(20011, 0.01F, 3), settings};
    token_set kept;
    for (const auto& [token, probability] : reference_distribution(row)) kept.insert(token);
    ASSERT_GT(kept.size(), 1);
    EXPECT_EQ(this->drawn(row, 150), kept);
  }
}

TYPED_TEST_P(Sampler, TiesHaveDefinedResults) {
  const std::vector<float> logits{0, 2, 1, 2, 1, -0.0F};
  EXPECT_EQ(this->drawn({logits}), (token_set{1}));
  EXPECT_EQ(this->drawn({{-1, -0.0F, 0}}), (token_set{1}));
  EXPECT_EQ(this->drawn({logits, {.temperature = 1, .top_k = 1}}), (token_set{1, 3}));
  EXPECT_EQ(this->drawn({logits, {.temperature = 1, .top_k = 3}}), (token_set{1, 2, 3, 4}));
  EXPECT_EQ(this->drawn({logits, {.temperature = 9, .top_k = 5}}), (token_set{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(this->drawn({logits, {.temperature = 1, .min_p = 1}}), (token_set{1, 3}));
  EXPECT_EQ(this->drawn({logits, {.temperature = 1, .top_p = 1e-30F}}), (token_set{1}));
  EXPECT_EQ(this->drawn({logits, {.temperature = 1, .top_p = 0.7F}}), (token_set{1, 2, 3}));
  EXPECT_EQ(this->drawn({{5, 5, 5, 5}, {.temperature = 1, .top_p = 0.5F}}), (token_set{0, 1}));
}

TYPED_TEST_P(Sampler, InfinitiesNaNAndMaskedRowsHaveDefinedResults) {
  for (const sampling_settings& settings : this->every_method()) {
    EXPECT_EQ(this->drawn({{9, INFINITY, -INFINITY, INFINITY}, settings}, 20), (token_set{1}));
    EXPECT_EQ(this->drawn({{-INFINITY, -INFINITY, -1e30F, -INFINITY}, settings}, 20), (token_set{2}));
    EXPECT_EQ(this->drawn({{-FLT_MAX, 0, FLT_MAX, 1}, settings}, 20), (token_set{2}));
    EXPECT_EQ(this->drawn({{1, INFINITY, NAN, 2}, settings}, 20), (token_set{no_token}));
    EXPECT_EQ(this->drawn({{-INFINITY, -INFINITY}, settings}, 20), (token_set{no_token}));
    EXPECT_EQ(this->drawn({.logits = {1, 2}, .settings = settings, .banned = {0, 1}}, 20),
              (token_set{no_token}));
    EXPECT_EQ(this->drawn({.logits = {NAN, 2}, .settings = settings, .banned = {0}}, 20), (token_set{1}));
  }
}

TYPED_TEST_P(Sampler, LogprobsOfOddRowsAreDefined) {
  const float half = std::log(0.5F);
  expect_same(
      solve<TypeParam>(
          {.rows = {{{1, INFINITY, INFINITY}}, {{-INFINITY, 3, -INFINITY}}, {{1, NAN, 2}}}, .top_count = 4}),
      {{1, 1, no_token},
       {half, 0, -INFINITY},
       {1, 2, 0, no_token, 1, no_token, no_token, no_token, no_token, no_token, no_token, no_token},
       {half, half, -INFINITY, -INFINITY, 0, -INFINITY, -INFINITY, -INFINITY, -INFINITY, -INFINITY, -INFINITY,
        -INFINITY}});
}

TYPED_TEST_P(Sampler, TinyTemperaturesAreGreedy) {
  for (sampling_settings settings : this->every_method()) {
    for (const float temperature : {1e-3F, 1e-4F, 1e-5F, 1e-44F, 0.0F}) {
      settings.temperature = temperature;
      EXPECT_EQ(this->drawn({{10, 30, 20}, settings}, 20), (token_set{1})) << temperature;
    }
  }
}

TYPED_TEST_P(Sampler, RulesApplyInOrderAndIgnoreUnknownIds) {
  const placed_problem<TypeParam> placed({{{.logits = {1, -1, 4, 4, 4},
                                            .prompt = {0, 0, 1, -1, 5, 1 << 30},
                                            .output = {2, 2, 2, -7, 5},
                                            .biases = {{0, 100}, {0, 5}, {3, 1}, {5, 1}, {-1, 1}},
                                            .repetition = 2,
                                            .frequency = 0.5F,
                                            .presence = 0.25F,
                                            .banned = {3}}}});
  TypeParam::run(placed.call);
  EXPECT_THAT(placed.outcome().tokens, testing::ElementsAre(4));
  EXPECT_THAT(TypeParam::read(placed.call.scratch, 5), testing::ElementsAre(3, -2, 0.25F, -INFINITY, 4));
}

TYPED_TEST_P(Sampler, AProcessorSeesItsSiteAndComesAfterTheMask) {
  const sampling_row plain{normal_logits(5000, 3, 1), {1, 0, 5, 0.5F}, 4200};
  EXPECT_THAT(solve<TypeParam>({{plain, plain}}, force_by_site{}).tokens, testing::ElementsAre(4200, 4201));
  sampling_row ruled = plain;
  ruled.output = {3, 20};
  ruled.banned = {4221};
  EXPECT_THAT(solve<TypeParam>({{plain, ruled}}, force_by_site{}).tokens, testing::ElementsAre(4200, 4221));
}

TYPED_TEST_P(Sampler, ARequestDrawsTheSameAloneAndInAnyRow) {
  for (sampling_settings settings : this->every_method()) {
    settings.temperature = 0.8F;
    settings.seed = 42;
    const sampling_row row{normal_logits(3001, 2, 5), settings, 17};
    const sampling_outcome alone = solve<TypeParam>({{row}, 1, 6});
    for (const int place : {0, 1, 40}) {
      sampling_problem batch = random_problem(41, 3001, 1, place);
      batch.rows[place] = row;
      const sampling_outcome together = solve<TypeParam>(batch);
      EXPECT_EQ(together.tokens[place], alone.tokens[0]);
      EXPECT_EQ(together.logprobs[place], alone.logprobs[0]);
    }
  }
}

TYPED_TEST_P(Sampler, ABanFollowsItsRequestWhenRowsAreReused) {
  sampling_row plain{std::vector<float>(40)};
  plain.logits[7] = 9;
  sampling_row banning = plain;
  banning.settings.temperature = 1;
  banning.banned = {7};
  const placed_problem<TypeParam> first({{plain, plain}});
  for (const std::vector<sampling_row>& rows :
       {std::vector{plain}, {banning}, {banning, plain}, {plain, banning}, {plain}}) {
    placed_problem<TypeParam> step({rows});
    step.call.scratch = first.call.scratch;
    TypeParam::run(step.call);
    const std::vector<token_id> drawn = step.outcome().tokens;
    for (std::size_t i = 0; i < rows.size(); ++i) EXPECT_EQ(drawn[i] == 7, rows[i].banned.empty());
  }
}

TYPED_TEST_P(Sampler, BadCallsNameTheirFault) {
  const placed_problem<TypeParam> placed({{{.logits = {1, 2, 3}, .banned = {0}}}});
  const auto with = [&](void (*change)(sampling_call<float>&)) {
    return [change, good = placed.call] {
      sampling_call<float> call = good;
      change(call);
      TypeParam::run(call);
    };
  };
  EXPECT_THAT(with([](auto& call) { call.logits.vocabulary = 0; }), fails_with("vocabulary is 0"));
  EXPECT_THAT(with([](auto& call) { call.logits.stride = 2; }), fails_with("3 logits", "2 apart"));
  EXPECT_THAT(with([](auto& call) { call.samples = 0; }), fails_with("samples"));
  EXPECT_THAT(with([](auto& call) { call.tokens = nullptr; }), fails_with("tokens"));
  EXPECT_THAT(with([](auto& call) { call.top_count = 2; }), fails_with("top is null"));
  EXPECT_THAT(with([](auto& call) { call.scratch = nullptr; }), fails_with("scratch", "1 x 3"));
  EXPECT_NO_THROW(with([](auto& call) { call = {.logits = {nullptr, 0, 3}}; })());
}

REGISTER_TYPED_TEST_SUITE_P(Sampler, FrequenciesFollowTheExactDistribution,
                            FiltersCutAtTheExactTokenOfALongRow, TiesHaveDefinedResults,
                            InfinitiesNaNAndMaskedRowsHaveDefinedResults, LogprobsOfOddRowsAreDefined,
                            TinyTemperaturesAreGreedy, RulesApplyInOrderAndIgnoreUnknownIds,
                            AProcessorSeesItsSiteAndComesAfterTheMask, ARequestDrawsTheSameAloneAndInAnyRow,
                            ABanFollowsItsRequestWhenRowsAreReused, BadCallsNameTheirFault);

}  // namespace stagecraft::test
