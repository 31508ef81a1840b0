#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stagecraft/api/draft_model.hpp"
#include "stagecraft/engine/ngram_lookup.hpp"
#include "support/backends.hpp"
#include "support/errors.hpp"
#include "support/fickle_drafter.hpp"
#include "support/scripted_model.hpp"

namespace api_speculation_test {

using namespace stagecraft;
using namespace stagecraft::test;
using ids = std::vector<token_id>;

class Speculation : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string problem = problem_with(GetParam()); !problem.empty()) GTEST_SKIP() << problem;
    options.cache_tokens = 512;
    options.max_context = 256;
    options.threads = 1;
  }

  /// The guesses are taken to cost nothing, so that it never backs off.
  [[nodiscard]] language_model load(const std::string& family, const drafter_maker& drafts = {}) const {
    load_options own = options;
    own.engine.speculation = {.drafts = drafts, .token_cost = 0};
    return load_folder(fixture_folder(family), own);
  }

  [[nodiscard]] drafter_maker drafts_of(const std::string& family) const {
    return draft_model([this, family] { return load(family); }, 0);
  }

  load_options options = options_for(GetParam());
};

TEST_P(Speculation, ItChangesNoTokenAndNoBitOfALogProbability) {
  const ids text = expected_ints("llama", "token_ids");
  std::vector<ids> prompts;
  for (const int length : std::vector{180, 120, 60, 1})
    prompts.emplace_back(text.begin(), text.begin() + length);
  const generate_options greedy{.max_tokens = 80, .ignore_eos = true, .logprobs = 2};
  const generate_options sampled{.max_tokens = 40,
                                 .temperature = 1,
                                 .top_p = 0.9F,
                                 .seed = 3,
                                 .n = 2,
                                 .min_tokens = 20,
                                 .repetition_penalty = 1.2F,
                                 .frequency_penalty = 0.2F,
                                 .biases = {{7, 2}},
                                 .logprobs = 0};
  for (const std::string family : {"llama", "gpt2"}) {
    for (const generate_options& settings : {greedy, sampled}) {
      const std::vector<generation> expected = load(family).generate_batch(prompts, settings);
      for (const drafter_maker& drafts : {fickle(drafts_of(family), 1), ngram_lookup(1, 1)}) {
        language_model llm = load(family, drafts);
        const std::vector<generation> found = llm.generate_batch(prompts, settings);
        for (std::size_t i = 0; i < prompts.size(); ++i) {
          for (int sample = 0; sample < settings.n; ++sample) {
            EXPECT_EQ(found[i].samples[sample].text, expected[i].samples[sample].text);
            EXPECT_TRUE(found[i].samples[sample].logprobs == expected[i].samples[sample].logprobs);
          }
        }
        EXPECT_GT(llm.stats().speculation.drafted_tokens, llm.stats().speculation.accepted_tokens);
      }
    }
  }
}

TEST_P(Speculation, AModelIsAlwaysRightAboutItselfUpToAStopString) {
  generate_options settings{.max_tokens = 90, .temperature = 1, .seed = 1, .ignore_eos = true};
  language_model plain = load("llama");
  language_model llm = load("llama", drafts_of("llama"));
  const std::string whole = plain.generate(ids{5, 6}, settings).text;
  EXPECT_EQ(llm.generate(ids{5, 6}, settings).text, whole);
  EXPECT_EQ(llm.stats().steps, 1 + ceil_div(89, 8));
  settings.stop = {whole.substr(whole.find_last_of("abcdefghijklmnopqrstuvwxyz"), 1)};
  const generation stopped = llm.generate(ids{5, 6}, settings);
  EXPECT_EQ(stopped.text, whole.substr(0, whole.find(settings.stop[0])));
  EXPECT_EQ(stopped.token_ids, plain.generate(ids{5, 6}, settings).token_ids);
}

INSTANTIATE_TEST_SUITE_P(On, Speculation, every_backend(), [](const auto& test) { return test.param; });

/// A scripted model whose tokenizer has these tokens, or that has none.
language_model scripted(int rows, const std::string& tokens, const drafter_maker& drafts = {}) {
  const temporary_folder folder;
  write_file(folder / "tokenizer.json", R"({"model": {"type": "BPE", "merges": [], "vocab": {)" + tokens +
                                            R"(}}, "decoder": {"type": "ByteLevel"}})");
  return {std::make_unique<scripted_model>(batch_limits{8, 2, 2, 8, 4}, 1, 0, rows),
          tokens.empty() ? std::nullopt : std::optional(tokenizer::from_folder(folder.path())),
          {},
          {.speculation = {.drafts = drafts}}};
}

TEST(DraftModel, ItMustHaveTheSameTokensButMayPadThemDifferently) {
  const std::string tokens = R"("a": 0, "b": 1, "c": 2)";
  const auto with_draft = [&](int rows, const std::string& own) {
    return [=] { scripted(11, tokens, draft_model([=] { return scripted(rows, own); })); };
  };
  EXPECT_NO_THROW(with_draft(16, tokens)());
  EXPECT_NO_THROW(with_draft(11, "")());
  EXPECT_THAT(with_draft(11, R"("a": 0, "c": 1, "b": 2)"), fails_with("draft model's vocabulary", "token 1"));
  EXPECT_THAT(with_draft(2, tokens), fails_with("draft model's vocabulary", "token 2"));
  EXPECT_THAT(with_draft(16, ""), fails_with("draft model's vocabulary", "16", "11"));
}

}  // namespace api_speculation_test
