#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/ngram_lookup.hpp"
#include "support/errors.hpp"
#include "support/forwarding_model.hpp"
#include "support/random_model.hpp"
#include "support/rank_requests.hpp"

namespace rank_requests_test {

using namespace stagecraft;
using namespace stagecraft::test;

TEST(RankRequests, RunOnOverlappedTensorRanks) {
  expect_plain_results({.tensor = 2, .overlap = true}, rank_options());
}

TEST(RankRequests, RunInAPipeline) { expect_plain_results({.pipeline = 2}, rank_options()); }

TEST(RankRequests, RunOnBothWithGuesses) {
  load_options options = rank_options();
  options.engine.speculation.drafts = ngram_lookup();
  expect_plain_results({.tensor = 2, .pipeline = 2}, options);
  expect_plain_results({.tensor = 2, .overlap = true}, options);
}

/// Notes how many sequences each step has, and how many steps are queued with it.
class step_counter final : public forwarding_model {
 public:
  step_counter(std::unique_ptr<model> inner, std::vector<std::pair<int, int>>& steps)
      : forwarding_model(std::move(inner)), steps_(steps) {}

  void submit(std::span<const chunk> chunks) override {
    steps_.emplace_back(chunks.size(), ++queued_);
    forwarding_model::submit(chunks);
  }
  std::vector<output_result> wait() override {
    --queued_;
    return forwarding_model::wait();
  }

 private:
  std::vector<std::pair<int, int>>& steps_;
  int queued_ = 0;
};

TEST(RankRequests, APipelineHasAMicroBatchForEachStage) {
  const std::vector<std::vector<token_id>> prompts{{1}, {2}, {3}, {4}, {5}, {6}, {7}, {8}};
  const generate_options settings{.max_tokens = 10, .ignore_eos = true};
  const auto alone =
      load_folder(fixture_folder("qwen3_moe_mixed"), rank_options()).generate_batch(prompts, settings);
  run_job({.pipeline = 4}, fixture_loader("qwen3_moe_mixed"), [&](language_model& llm) {
    std::vector<std::pair<int, int>> steps;
    engine counted(std::make_unique<step_counter>(std::move(llm).take_model(), steps), {},
                   {.background = false});
    EXPECT_TRUE(std::ranges::equal(counted.generate_batch(prompts, settings), alone, {},
                                   &generation::token_ids, &generation::token_ids));
    ASSERT_GE(steps.size(), 40);
    EXPECT_THAT(std::span(steps).subspan(3, 30), testing::Each(std::pair(2, 4)));
  });
}

/// Notes how many outputs each step has.
class output_counter final : public forwarding_model {
 public:
  output_counter(std::unique_ptr<model> inner, std::vector<int>& steps)
      : forwarding_model(std::move(inner)), steps_(steps) {}

  std::vector<output_result> wait() override {
    std::vector<output_result> results = forwarding_model::wait();
    steps_.push_back(static_cast<int>(results.size()));
    return results;
  }

 private:
  std::vector<int>& steps_;
};

// A row of these logits takes 4 MB while it is gathered, so 96 MiB hold one run of 16.
TEST(RankRequests, AWideVocabularyIsScoredInSmallerSteps) {
  const random_model made(
      R"({"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 8, "vocab_size": 400000,
      "num_attention_heads": 2, "intermediate_size": 8, "tie_word_embeddings": true})");
  const std::vector<token_id> ids(made.ids.begin(), made.ids.begin() + 21);
  const generate_options settings{.max_tokens = 0, .prompt_logprobs = 0};
  const generation alone = load_weights(made.file, made.tensors, rank_options()).generate(ids, settings);
  run_job(
      {.tensor = 2},
      [&](const parallel_options& own) {
        return load_parallel(made.file, made.tensors, own, rank_options());
      },
      [&](language_model& llm) {
        std::vector<int> steps;
        engine counted(std::make_unique<output_counter>(std::move(llm).take_model(), steps), {},
                       {.background = false});
        const generation split = counted.generate(ids, settings);
        EXPECT_THAT(steps, testing::ElementsAre(16, 5));
        ASSERT_EQ(split.prompt_logprobs.size(), 20);
        for (int i = 0; i < 20; ++i)
          EXPECT_NEAR(split.prompt_logprobs[i].logprob, alone.prompt_logprobs[i].logprob, 1e-4);
      });
}

TEST(RankRequests, AMistakeFailsAlone) {
  run_job({.tensor = 2}, fixture_loader("llama"), [](language_model& llm) {
    const std::vector<token_id> ids{1, 2, 3};
    EXPECT_THAT([&] { llm.forward(ids, {{"qkv"}}); }, fails_with("cannot be tapped"));
    const std::unique_ptr<model> runner = std::move(llm).take_model();
    const int page = runner->info().limits.pages;
    const chunk outside{ids, 0, {&page, 1}};
    EXPECT_THAT([&] { runner->submit({&outside, 1}); }, fails_with("outside the cache"));
    EXPECT_EQ(ragged_logits(*runner, ids, 2).size(), 3 * runner->info().vocab_size);
  });
}

class RanksOnOneGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!gpu_problem().empty()) GTEST_SKIP() << gpu_problem();
  }

  static void expect_fixture(const std::string& family, const parallel_options& split) {
    for (const char* type : {"bfloat16", "float16"}) {
      for (const int longest_chunk : {1, 40}) {
        SCOPED_TRACE(fmt::format("{} in {}, {} x {}, chunks of {}", family, type, split.tensor,
                                 split.pipeline, longest_chunk));
        run_job(split, fixture_loader(family, rank_options(type)),
                [&](language_model& llm) { expect_fixture_logits(llm, family, longest_chunk); });
      }
    }
  }
};

// A rank's widths must be multiples of 8, which limits the fixtures.
TEST_F(RanksOnOneGpu, MatchTransformersThroughTheHost) {
  expect_fixture("llama", {.tensor = 4});
  expect_fixture("llama", {.tensor = 2, .pipeline = 2});
  expect_fixture("gpt2", {.pipeline = 2});
  expect_fixture("bloom", {.tensor = 3});
  expect_fixture("mixtral", {.pipeline = 2});
}

TEST_F(RanksOnOneGpu, RunRequestsThroughTheHost) {
  expect_plain_results({.tensor = 2}, rank_options("bfloat16"));
  expect_plain_results({.tensor = 2, .overlap = true}, rank_options("bfloat16"));
  expect_plain_results({.pipeline = 2}, rank_options("bfloat16"));
}

TEST_F(RanksOnOneGpu, SplitOrSpreadExperts) {
  for (const bool spreads : {false, true}) {
    expect_like_one_device(random_model(divisible_configs().back()), {.tensor = 2, .spread_experts = spreads},
                           rank_options("float16"));
  }
}

TEST_F(RanksOnOneGpu, ShareQuantisedWeights) {
  load_options options = rank_options("float16");
  options.quantize.weights = format_of<int8_format>;
  for (const std::string& json : divisible_configs())
    expect_like_one_device(random_model(json), {.tensor = 2}, options);
}

TEST_F(RanksOnOneGpu, OverlapChangesNoBit) {
  for (const std::string& json : divisible_configs()) {
    const random_model made(json);
    load_options options = rank_options("bfloat16");
    if (json == divisible_configs().front()) options.ops.exclude = {"embedding", "attention"};
    const auto logits_of = [&](const parallel_options& split) {
      std::vector<std::vector<float>> all;
      run_job(
          split,
          [&](const parallel_options& own) { return load_parallel(made.file, made.tensors, own, options); },
          [&](language_model& llm) {
            const std::unique_ptr<model> runner = std::move(llm).take_model();
            for (const int longest_chunk : {2, 40})
              all.push_back(ragged_logits(*runner, made.ids, longest_chunk));
          });
      return all;
    };
    const auto whole = logits_of({.tensor = 2});
    EXPECT_TRUE(logits_of({.tensor = 2, .overlap = true}) == whole) << json;
    EXPECT_TRUE(logits_of({.tensor = 2, .pipeline = 2, .overlap = true}) == whole) << json;
  }
}

}  // namespace rank_requests_test
