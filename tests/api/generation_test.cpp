#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <future>
#include <stdexcept>
#include <string>
#include <vector>

#include "support/backends.hpp"
#include "support/errors.hpp"

namespace generation_test {

using namespace stagecraft;
using namespace stagecraft::test;

class Generation : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (!problem_with(GetParam()).empty()) GTEST_SKIP() << problem_with(GetParam());
  }
  [[nodiscard]] language_model load() const { return load_folder(fixture_folder("qwen3"), options); }

  load_options options = options_for(GetParam());
};

TEST_P(Generation, StreamedTextIsWholeAndEqualsTheResult) {
  language_model llm = load();
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    std::string streamed;
    const auto on_text = [&](std::string_view text) {
      EXPECT_NO_THROW(static_cast<void>(nlohmann::json(text).dump()));  // It throws on broken UTF-8.
      streamed += text;
    };
    const generation result =
        llm.generate("héllo", {.max_tokens = 40, .temperature = 5, .seed = seed, .on_text = on_text});
    EXPECT_EQ(streamed, result.text);
  }
}

TEST_P(Generation, ACharacterCutByTheLimitEndsInAReplacement) {
  language_model llm = load();
  const tokenizer vocabulary = tokenizer::from_folder(fixture_folder("qwen3"));
  int cut_short = 0;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    std::string streamed;
    const generation result =
        llm.generate("a", {.max_tokens = 2,
                           .temperature = 5,
                           .seed = seed,
                           .ignore_eos = true,
                           .on_text = [&](std::string_view text) { streamed += text; }});
    text_stream stream(vocabulary);
    for (const token_id id : result.token_ids) stream.push(id);
    if (stream.finish().empty()) continue;
    ++cut_short;
    EXPECT_TRUE(result.text.ends_with("\uFFFD"));
    EXPECT_EQ(streamed, result.text);
    EXPECT_EQ(result.finish, finish_reason::length);
  }
  EXPECT_GT(cut_short, 0);
}

TEST_P(Generation, ABatchGivesEachPromptWhatItGetsAlone) {
  options.max_sequences = 10;
  options.max_batch_tokens = 48;
  options.cache_tokens = 700;
  language_model llm = load();
  const std::vector<token_id> ids = expected_ints("qwen3", "token_ids");
  std::vector<std::vector<token_id>> prompts;
  for (const int length : {3, 100, 1, 64, 49, 280, 5, 5, 7, 9, 2, 4, 6, 8, 10, 11, 12, 13})
    prompts.emplace_back(ids.end() - length, ids.end());
  const generate_options settings{.max_tokens = 30, .temperature = 0.8F, .seed = 42};
  const std::vector<generation> together = llm.generate_batch(prompts, settings);
  for (std::size_t i = 0; i < prompts.size(); ++i)
    EXPECT_EQ(together[i].token_ids, llm.generate(prompts[i], settings).token_ids) << i;
  EXPECT_NE(llm.generate(prompts[0], {.temperature = 9}).token_ids,
            llm.generate(prompts[0], {.temperature = 9}).token_ids);
  EXPECT_TRUE(llm.generate_batch({}).empty());
}

TEST_P(Generation, SamplesFollowTheSoftmax) {
  language_model llm = load();
  const std::vector<token_id> prompt{17};
  const std::vector<float> logits = llm.logits(prompt);
  for (const float temperature : {0.7F, 3.0F}) {
    constexpr int draws = 10000;
    std::vector<int> counts(logits.size());
    for (std::uint64_t seed = 0; seed < draws; seed += 250) {
      const generation drawn =
          llm.generate(prompt, {.max_tokens = 1, .temperature = temperature, .seed = seed, .n = 250});
      for (const completion& sample : drawn.samples) ++counts[sample.token_ids[0]];
    }

    double total = 0;
    for (const float logit : logits) total += std::exp(logit / temperature);
    // Pearson's statistic, with rare tokens pooled until they expect ten draws.
    double statistic = 0;
    double bins = 0;
    double expected = 0;
    double seen = 0;
    for (std::size_t i = 0; i < logits.size(); ++i) {
      expected += draws * std::exp(logits[i] / temperature) / total;
      seen += counts[i];
      if (expected < 10) continue;
      statistic += std::pow(seen - expected, 2) / expected;
      ++bins;
      expected = seen = 0;
    }
    ASSERT_GT(bins, 10);
    EXPECT_LT(statistic, bins + (4 * std::sqrt(2 * bins))) << temperature;
  }
}

TEST_P(Generation, EachFilterAtItsTightestIsGreedy) {
  language_model llm = load();
  const std::vector<token_id> greedy = llm.generate("abc").token_ids;
  const std::vector<token_id> hot = llm.generate("abc", {.temperature = 9, .seed = 1}).token_ids;
  ASSERT_NE(hot, greedy);
  EXPECT_EQ(llm.generate("abc", {.temperature = 9, .top_k = 1}).token_ids, greedy);
  EXPECT_EQ(llm.generate("abc", {.temperature = 9, .top_p = 1e-6F}).token_ids, greedy);
  EXPECT_EQ(llm.generate("abc", {.temperature = 9, .min_p = 1}).token_ids, greedy);
  EXPECT_EQ(llm.generate("abc", {.temperature = 9, .top_k = -1, .seed = 1}).token_ids, hot);
}

TEST_P(Generation, ARequestIsUnchangedByItsNeighboursFilters) {
  options.engine.background = false;
  language_model llm = load();
  const std::vector<token_id> prompt{17, 4};
  const std::vector<generate_options> settings{
      {40, 0.8F, 0, 1, 0, 42}, {10, 2, 20, 0.9F, 0, 1}, {40}, {20, 3, 0, 0.7F, 0.1F, 2}, {40, 3, 0, 1, 0, 3}};
  std::vector<request_handle> together;
  together.reserve(settings.size());
  for (const generate_options& one : settings) together.push_back(llm.submit(prompt, one));
  for (request_handle& one : together) one.get();
  for (std::size_t i = 0; i < settings.size(); ++i)
    EXPECT_EQ(together[i].get().token_ids, llm.generate(prompt, settings[i]).token_ids) << i;
}

TEST_P(Generation, TinyTemperaturesAreGreedy) {
  language_model llm = load();
  for (const float temperature : {1e-5F, 1e-20F, 1e-44F}) {
    EXPECT_EQ(llm.generate("abc", {.temperature = temperature}).token_ids, llm.generate("abc").token_ids);
  }
}

TEST_P(Generation, BadRequestsAndThrowingCallbacksLeaveTheModelUsable) {
  language_model llm = load();
  const generation before = llm.generate("abc");
  EXPECT_THAT([&] { llm.generate(""); }, fails_with("empty"));
  EXPECT_THAT([&] { llm.generate(std::vector<token_id>(512, 1)); },
              fails_with("512 tokens", "context of 512"));
  EXPECT_THAT([&] { llm.generate(std::vector<token_id>{301}); }, fails_with("301", "vocabulary"));
  EXPECT_THAT([&] { llm.generate(std::vector<token_id>{-1}); }, fails_with("-1", "vocabulary"));
  EXPECT_THAT([&] { llm.generate("abc", {.max_tokens = 0}); }, fails_with("max_tokens"));
  EXPECT_THAT([&] { llm.generate("abc", {.temperature = NAN}); }, fails_with("temperature"));
  EXPECT_THAT([&] { llm.generate("abc", {.top_k = -2}); }, fails_with("top_k is -2"));
  EXPECT_THAT([&] { llm.generate("abc", {.top_p = 0}); }, fails_with("top_p is 0"));
  EXPECT_THAT([&] { llm.generate("abc", {.min_p = 2}); }, fails_with("min_p is 2"));
  EXPECT_THAT(([&] { llm.generate_batch(std::vector<std::vector<token_id>>{{1}, {}}); }),
              fails_with("prompt 2 of 2", "empty"));
  EXPECT_THAT([&] { llm.score("a"); }, fails_with("at least 2"));
  EXPECT_THAT([&] { llm.generate("abc", {.processor = [&](auto, auto) { llm.generate("x"); }}); },
              fails_with("processor"));
  EXPECT_THROW(llm.generate("abc", {.on_token = [](auto, auto) { throw std::domain_error("mine"); }}),
               std::domain_error);
  EXPECT_EQ(llm.generate("abc").token_ids, before.token_ids);
}

TEST_P(Generation, ThreadsShareModels) {
  language_model first = load();
  language_model second = load();
  const auto make = [](language_model* llm) {
    return llm->generate("abc", {.max_tokens = 100, .ignore_eos = true}).token_ids;
  };
  std::vector<std::future<std::vector<token_id>>> results;
  for (language_model* llm : {&first, &second, &first, &second})
    results.push_back(std::async(std::launch::async, make, llm));
  const std::vector<token_id> expected = make(&first);
  for (auto& result : results) EXPECT_EQ(result.get(), expected);
}

struct range_names : profiler {
  void push(const std::string& name) override { names.push_back(name); }
  void pop() noexcept override {}
  std::vector<std::string> names;
};

TEST_P(Generation, AProfilerGetsStagesAndOperations) {
  range_names ranges;
  options.ranges = &ranges;
  load().generate("a", {.max_tokens = 1});
  ASSERT_GT(ranges.names.size(), 4);
  EXPECT_THAT(std::span(ranges.names).first(4),
              testing::ElementsAre("primary0", "embedding", "primary1", testing::StartsWith("rms_norm")));
}

INSTANTIATE_TEST_SUITE_P(On, Generation, testing::Values("native", "cpu", "bfloat16"),
                         [](const auto& test) { return test.param; });

}  // namespace generation_test
