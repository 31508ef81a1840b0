#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "stagecraft/engine/engine.hpp"
#include "stagecraft/engine/ngram_lookup.hpp"
#include "support/errors.hpp"
#include "support/plain_loop.hpp"
#include "support/scripted_model.hpp"

namespace speculation_test {

using namespace stagecraft;
using namespace stagecraft::test;
using testing::ElementsAre;
using testing::IsEmpty;
using ids = std::vector<token_id>;

constexpr batch_limits roomy{256, 64, 128, 400, 16};
const plain_loop plain{scripted_logits, {}, roomy.pages * roomy.page_tokens};

/// Answers each draft with a function, and keeps the set of sequences that it has not been told to forget.
class told_drafter final : public drafter {
 public:
  told_drafter(std::function<void(draft&)> answer, std::set<std::uint64_t>& known)
      : answer_(std::move(answer)), known_(known) {}

  void propose(std::span<draft> drafts) override {
    for (draft& one : drafts) {
      known_.insert(one.sequence);
      answer_(one);
    }
  }
  void forget(std::uint64_t sequence) noexcept override { known_.erase(sequence); }

 private:
  std::function<void(draft&)> answer_;
  std::set<std::uint64_t>& known_;
};

void guess_right(draft& one) {
  one.guesses = plain.sample({one.tokens.begin(), one.tokens.end()}, {.max_tokens = one.most}).token_ids;
}

void guess_wrong(draft& one) {
  guess_right(one);
  for (token_id& guess : one.guesses) guess = (guess + 1) % scripted_vocabulary;
}

/// At each queue depth.
class Speculation : public testing::TestWithParam<int> {
 protected:
  engine start(speculation_options options) {
    auto source = std::make_unique<scripted_model>(roomy, GetParam());
    script = source.get();
    return engine(std::move(source), {}, {.background = false, .speculation = std::move(options)});
  }

  drafter_maker told(const std::function<void(draft&)>& answer) {
    return [this, answer](const auto&...) { return std::make_unique<told_drafter>(answer, known); };
  }

  /// Checks a greedy request's tokens, and gives the engine's counts since it began.
  static engine_stats run(engine& llm, const generate_options& options) {
    EXPECT_EQ(llm.generate(ids{1, 2}, options).token_ids, plain.sample({1, 2}, options).token_ids);
    return llm.stats();
  }

  scripted_model* script = nullptr;
  std::set<std::uint64_t> known;
};

TEST_P(Speculation, RightGuessesSaveTheirSteps) {
  engine llm = start({.drafts = told(guess_right), .max_guesses = 4});
  const engine_stats stats = run(llm, {.max_tokens = 1 + (20 * 5)});
  EXPECT_EQ(stats.steps, 1 + 20);
  EXPECT_EQ(stats.speculation.drafted_tokens, 20 * 4);
  EXPECT_EQ(stats.speculation.accepted_tokens, 20 * 4);
  EXPECT_THAT(known, IsEmpty());
}

TEST_P(Speculation, ItBacksOffFromWrongGuessesAndComesBack) {
  engine wrong = start({.drafts = told(guess_wrong)});
  const speculation_counts wasted = run(wrong, {.max_tokens = 1000}).speculation;
  EXPECT_EQ(wasted.accepted_tokens, 0);
  EXPECT_LT(wasted.drafted_tokens, 50);
  engine late = start(
      {.drafts = told([](draft& one) { one.tokens.size() < 300 ? guess_wrong(one) : guess_right(one); })});
  EXPECT_GT(run(late, {.max_tokens = 1000}).speculation.accepted_tokens, 500);
}

TEST_P(Speculation, GuessesNeverMakeAStepLargerThanItsLimit) {
  for (const int samples : {3, 12}) {
    engine llm = start({.drafts = told(guess_right), .max_step_tokens = 12});
    int largest = 0;
    script->on_submit = [&](std::span<const chunk> chunks) {
      int tokens = 0;
      for (const chunk& part : chunks) tokens += static_cast<int>(part.ids.size());
      largest = std::max(largest, tokens);
    };
    llm.generate_batch(std::vector<ids>(samples, {1}), {.max_tokens = 50});
    EXPECT_EQ(largest, 12);
    EXPECT_EQ(llm.stats().speculation.drafted_tokens > 0, samples < 12);
  }
}

TEST_P(Speculation, AStepWithoutGuessesIsStillQueuedAhead) {
  engine llm = start({.drafts = told([](draft& /*one*/) {})});
  int fed_back = 0;
  script->on_submit = [&](std::span<const chunk> chunks) { fed_back += chunks[0].ids[0] < 0 ? 1 : 0; };
  run(llm, {.max_tokens = 10});
  EXPECT_EQ(fed_back, GetParam() == 2 ? 9 : 0);
}

TEST_P(Speculation, ADrafterThatThrowsIsCountedAndAskedLessOften) {
  engine llm = start({.drafts = told([](draft& /*one*/) { throw std::runtime_error("lost"); })});
  EXPECT_THAT(run(llm, {.max_tokens = 500}).speculation.failures,
              testing::AllOf(testing::Gt(0), testing::Lt(30)));
}

TEST_P(Speculation, AnAbortedSequenceIsForgotten) {
  engine llm = start({.drafts = told(guess_right)});
  request_handle handle = llm.submit(ids{1}, {.max_tokens = 500});
  for (int i = 0; i < 3; ++i) llm.step();
  EXPECT_EQ(known.size(), 1);
  handle.abort();
  EXPECT_EQ(handle.get().finish, finish_reason::abort);
  EXPECT_THAT(known, IsEmpty());
  EXPECT_EQ(llm.stats().used_pages, 0);
}

TEST_P(Speculation, ADraftsPagesHoldWhatTheModelStoredForItsTokens) {
  int checked = 0;
  engine llm = start({.drafts = told([&](draft& one) {
                        for (int i = 0; i + 1 < std::ssize(one.tokens); ++i, ++checked)
                          EXPECT_EQ(script->cached(one.pages[i / roomy.page_tokens], i), one.tokens[i]);
                        one.tokens.size() % 3 == 0 ? guess_wrong(one) : guess_right(one);
                      })});
  run(llm, {.max_tokens = 100});
  EXPECT_GT(checked, 500);
}

TEST_P(Speculation, ADraftModelSharesTheNoiseAndThePenalties) {
  engine llm = start({.drafts = scripted_drafts(roomy)});
  const engine_stats stats =
      run(llm, {.max_tokens = 200, .temperature = 1.5F, .top_k = 6, .seed = 5, .frequency_penalty = 0.3F});
  EXPECT_GT(stats.speculation.drafted_tokens, 150);
  EXPECT_EQ(stats.speculation.accepted_tokens, stats.speculation.drafted_tokens);
}

/// The second and third tokens, against their exact probabilities. The draft model prefers token 0.
TEST_P(Speculation, SampledTokensHaveTheModelsDistribution) {
  constexpr int size = scripted_vocabulary;
  constexpr int draws = 20000;
  constexpr float temperature = 2;
  const auto skewed = [](std::span<const token_id> text) {
    std::vector<float> logits = scripted_logits(text);
    logits[0] += 4;
    return logits;
  };
  engine llm = start({.drafts = scripted_drafts(roomy, skewed)});
  std::vector<int> seen(size * size);
  for (int seed = 0; seed < draws; ++seed) {
    const ids made =
        llm.generate(ids{1}, {.max_tokens = 4, .temperature = temperature, .seed = seed}).token_ids;
    ++seen[(made[1] * size) + made[2]];
  }
  const auto chance = [&](const ids& text, token_id next) {
    std::vector<float> logits = scripted_logits(text);
    for (float& logit : logits) logit /= temperature;
    return std::exp(plain_loop::log_softmax(logits)[next]);
  };
  double chi_square = 0;
  for (int cell = 0; cell < size * size; ++cell) {
    double expected = 0;
    for (token_id first = 0; first < size; ++first) {
      expected += draws * chance({1}, first) * chance({1, first}, cell / size) *
                  chance({1, first, cell / size}, cell % size);
    }
    chi_square += std::pow(seen[cell] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 173.6);  // Passed by one in a thousand, at 120 degrees of freedom.
  const speculation_counts counts = llm.stats().speculation;
  EXPECT_GT(counts.accepted_tokens, draws / 4);
  EXPECT_GT(counts.drafted_tokens - counts.accepted_tokens, draws / 4);
}

TEST_P(Speculation, BadOptionsAreRefusedByName) {
  EXPECT_THAT(([&] { start({.drafts = ngram_lookup(), .max_guesses = 0}); }), fails_with("max_guesses is 0"));
  EXPECT_THAT(([&] { start({.drafts = ngram_lookup(), .max_step_tokens = 1}); }),
              fails_with("max_step_tokens is 1"));
  EXPECT_THAT(([&] { start({.drafts = ngram_lookup(), .token_cost = NAN}); }), fails_with("token_cost"));
  EXPECT_THAT([&] { start({.drafts = ngram_lookup(5, 4)}); }, fails_with("shortest n-gram is 5"));
  EXPECT_THAT([&] { start({.drafts = [](const auto&...) { return nullptr; }}); }, fails_with("no drafter"));
}

INSTANTIATE_TEST_SUITE_P(Depth, Speculation, testing::Values(1, 2), testing::PrintToStringParamName());

TEST(NgramLookup, ItCopiesWhatFollowedTheLongestAndLatestMatch) {
  const auto guesses = [](const ids& tokens, int most = 6) {
    draft one{.tokens = tokens, .most = most};
    ngram_drafter(2, 4).propose({&one, 1});
    return one.guesses;
  };
  EXPECT_THAT(guesses({1}), IsEmpty());
  EXPECT_THAT(guesses({1, 2, 3, 2}), IsEmpty());
  EXPECT_THAT(guesses({1, 2, 3, 4, 1, 2, 5, 6, 1, 2}), ElementsAre(5, 6));
  EXPECT_THAT(guesses({0, 1, 2, 3, 4, 1, 2, 5, 0, 1, 2}), ElementsAre(3, 4, 1));
  EXPECT_THAT(guesses({0, 1, 2, 3, 4, 1, 2, 5, 0, 1, 2}, 1), ElementsAre(3));
  EXPECT_THAT(guesses({1, 2, 1, 2, 1, 2}), ElementsAre(1, 2, 1, 2, 1, 2));
}

}  // namespace speculation_test
