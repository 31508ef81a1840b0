#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/ngram_lookup.hpp"
#include "support/errors.hpp"
#include "support/forwarding_model.hpp"
#include "support/plain_loop.hpp"
#include "support/random_model.hpp"
#include "support/random_requests.hpp"
#include "support/ranks.hpp"

#ifdef STAGECRAFT_HAS_NCCL
#include "stagecraft/parallel/nccl_exchange.cuh"
#endif

namespace rank_requests_test {

using namespace stagecraft;
using namespace stagecraft::test;

/// Requests with every setting, in a cache too small for them all, get what a plain loop over the logits
/// does.
void expect_plain_results(const parallel_options& split, load_options options) {
  options.max_batch_tokens = 50;
  options.max_context = 128;
  options.cache_tokens = 512;
  run_job(split, fixture_loader("llama", options), [](language_model& llm) {
    const plain_loop plain{
        [&](std::span<const token_id> so_far) {
          return llm.forward(so_far, {}, {static_cast<int>(so_far.size()) - 1}).logits.values;
        },
        llm.end_tokens(), llm.info().max_context};
    random_requests random(7, llm.info().vocab_size);
    std::vector<std::pair<generate_options, request_handle>> requests;
    for (int i = 0; i < 30; ++i) {
      const generate_options settings = random.options(6);
      requests.emplace_back(settings, llm.submit(random.prompt(80), settings));
    }
    for (auto& request : requests) request.second.get();
    for (auto& [settings, handle] : requests) {
      const generation result = handle.get();
      EXPECT_TRUE(same_tokens(result.samples, plain.run(result.prompt_token_ids, settings)));
      if (settings.logprobs.value_or(0) == 0) continue;
      EXPECT_NEAR(result.logprobs.at(0).top.at(0).logprob,
                  std::ranges::max(plain_loop::log_softmax(plain.logits_after(result.prompt_token_ids))),
                  1e-4);
    }
  });
}

TEST(RankRequests, RunOnOverlappedTensorRanks) {
  expect_plain_results({.tensor = 2, .overlap = true}, rank_options());
}

TEST(RankRequests, RunInAPipeline) { expect_plain_results({.pipeline = 2}, rank_options()); }

TEST(RankRequests, RunOnBothWithGuesses) {
  load_options options = rank_options();
  options.engine.speculation.drafts = ngram_lookup();
  expect_plain_results({.tensor = 2, .pipeline = 2}, options);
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

TEST_F(RanksOnOneGpu, ALoneRankRunsNcclInsideItsGraphs) {
#ifdef STAGECRAFT_HAS_NCCL
  expect_fixture("llama", {.gpu_exchange = nccl_exchange::make});
  expect_plain_results({.gpu_exchange = nccl_exchange::make}, rank_options("bfloat16"));
#else
  GTEST_SKIP() << "this build has no NCCL";
#endif
}

}  // namespace rank_requests_test
