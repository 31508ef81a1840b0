#include "stagecraft/engine/engine.hpp"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <atomic>
#include <chrono>
#include <future>
#include <latch>
#include <memory>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "support/errors.hpp"
#include "support/fickle_drafter.hpp"
#include "support/plain_loop.hpp"
#include "support/random_requests.hpp"
#include "support/scripted_model.hpp"
#include "support/soak.hpp"

namespace engine_test {

using namespace stagecraft;
using namespace stagecraft::test;
using namespace std::chrono_literals;
using ids = std::vector<token_id>;

constexpr token_id end_token = 3;

/// An engine on a scripted model, which stays within reach.
struct rig {
  explicit rig(const batch_limits& limits = {24, 4, 8, 64, 16}, const engine_options& options = {},
               int depth = 2, int context = 0)
      : script(new scripted_model(limits, depth, context)),
        llm(std::unique_ptr<model>(script), {end_token}, options) {}

  scripted_model* script;
  engine llm;
  plain_loop plain{scripted_logits, {end_token}, llm.info().max_context};
};

const engine_options stepped{.background = false};
const generate_options endless{.max_tokens = 1000, .ignore_eos = true};

void expect_scores(const scored_token& scored, const ids& before, token_id token, int listed) {
  std::vector<double> expected = plain_loop::log_softmax(scripted_logits(before));
  RC_ASSERT(scored.token == token);
  RC_ASSERT(std::abs(scored.logprob - expected[token]) < 1e-5);
  RC_ASSERT(std::ssize(scored.top) == listed);
  std::ranges::sort(expected, std::greater<>());
  for (int i = 0; i < listed; ++i) RC_ASSERT(std::abs(scored.top[i].logprob - expected[i]) < 1e-5);
}

void expect_logprobs(const generation& result, const generate_options& options) {
  const ids& prompt = result.prompt_token_ids;
  RC_ASSERT(result.prompt_logprobs.size() == (options.prompt_logprobs ? prompt.size() - 1 : 0));
  for (int i = 0; i < std::ssize(result.prompt_logprobs); ++i)
    expect_scores(result.prompt_logprobs[i], {prompt.begin(), prompt.begin() + i + 1}, prompt[i + 1],
                  options.prompt_logprobs.value_or(0));
  for (const completion& sample : result.samples) {
    RC_ASSERT(sample.logprobs.size() == (options.logprobs ? sample.token_ids.size() : 0));
    ids text = prompt;
    for (std::size_t i = 0; i < sample.logprobs.size(); text.push_back(sample.token_ids[i++]))
      expect_scores(sample.logprobs[i], text, sample.token_ids[i], options.logprobs.value_or(0));
  }
}

batch_limits random_limits(random_requests& random) {
  const int sequences = random.between(1, 6);
  const int tokens = sequences + random.between(0, 12);
  return {tokens,
          sequences,
          random.between(sequences, tokens),
          random.between(2, 14),
          random.between(1, 6),
          random.between(0, 20)};
}

void expect_plain_results(random_requests& random, const speculation_options& speculation) {
  const batch_limits limits = random_limits(random);
  rig test(limits, {.prefix_caching = !random.one_in(3), .background = false, .speculation = speculation},
           random.between(1, 2));
  std::vector<std::pair<generate_options, request_handle>> requests;
  for (int i = random.between(1, 25); i > 0; --i) {
    const generate_options options = random.options(15);
    const ids prompt = random.prompt(std::min(test.plain.context - 1, 25));
    requests.emplace_back(options, test.llm.submit(prompt, options));
    if (random.one_in(3)) test.llm.step();
    if (!random.one_in(10)) continue;
    const int position = random.between(0, static_cast<int>(prompt.size()) - 1);
    RC_ASSERT(test.llm.forward(prompt, {}, {position}).logits.values ==
              scripted_logits(std::span(prompt).first(position + 1)));
  }
  for (auto& [options, handle] : requests) {
    const generation result = handle.get();
    RC_ASSERT(same_tokens(result.samples, test.plain.run(result.prompt_token_ids, options)));
    expect_logprobs(result, options);
    // The pages that its output filled may now be found in the cache.
    ids whole = result.prompt_token_ids;
    whole.insert(whole.end(), result.token_ids.begin(), result.token_ids.end());
    if (std::ssize(whole) < test.plain.context)
      RC_ASSERT(same_tokens(test.llm.generate(whole).samples, test.plain.run(whole, {})));
  }
  RC_ASSERT(test.llm.stats().used_pages == 0);
}

RC_GTEST_PROP(Engine, EveryRequestGetsWhatAPlainLoopGives, (std::uint64_t seed)) {
  random_requests random(seed, scripted_vocabulary);
  expect_plain_results(random, {});
}

RC_GTEST_PROP(Engine, NoDrafterChangesWhatARequestGets, (std::uint64_t seed)) {
  random_requests random(seed, scripted_vocabulary);
  const drafter_maker honest = scripted_drafts(random_limits(random));
  expect_plain_results(random, {.drafts = random.one_in(4) ? honest : fickle(honest, seed),
                                .max_guesses = random.between(1, 9),
                                .max_step_tokens = random.between(2, 30),
                                .token_cost = random.one_in(2) ? 0 : 0.1});
}

TEST(Engine, APromptThatCanNeverFitIsRefusedAtOnceAndALongReplyEnds) {
  rig test({24, 4, 8, 4, 16});
  EXPECT_THAT([&] { test.llm.submit(ids(100, 1)); }, fails_with("100 tokens", "cache holds 64"));
  EXPECT_EQ(test.llm.generate(ids(5, 1), {.max_tokens = 3, .ignore_eos = true}).token_ids.size(), 3);
  const generation result = test.llm.generate(ids(60, 1), {.max_tokens = 50, .ignore_eos = true});
  EXPECT_EQ(result.token_ids.size(), 4);
  EXPECT_EQ(result.finish, finish_reason::length);
}

TEST(Engine, CancellingAfterTheFirstChunkReleasesEachPageOnce) {
  rig test({24, 4, 8, 16, 16}, stepped, 1);
  request_handle other = test.llm.submit(ids{1, 2}, {.max_tokens = 40, .ignore_eos = true});
  request_handle cancelled = test.llm.submit(ids(100, 4), {.id = "long"});
  test.llm.step();
  EXPECT_EQ(test.llm.stats().used_pages, 1 + 7);
  test.llm.abort("long");
  test.llm.abort("unknown");
  EXPECT_EQ(cancelled.get().finish, finish_reason::abort);
  cancelled.abort();
  test.llm.step();
  EXPECT_EQ(test.llm.stats().used_pages, 1);
  EXPECT_EQ(other.get().token_ids,
            test.plain.sample({1, 2}, {.max_tokens = 40, .ignore_eos = true}).token_ids);
  EXPECT_EQ(test.llm.stats().used_pages, 0);
}

TEST(Engine, ARequestAbortedBeforeItsFirstStepNeverRuns) {
  rig test({24, 4, 8, 16, 16}, stepped);
  request_handle handle = test.llm.submit(ids{1});
  handle.abort();
  test.llm.submit(ids{2});  // Dropping the handle aborts it.
  EXPECT_FALSE(test.llm.step());
  EXPECT_EQ(handle.get().finish, finish_reason::abort);
  EXPECT_EQ(test.llm.stats().steps, 0);
}

TEST(Engine, AFormatDoesNotStopAStepFromBeingQueuedAhead) {
  rig test({24, 4, 8, 16, 16}, {.background = false});
  int fed_back = 0;
  test.script->on_submit = [&](std::span<const chunk> chunks) { fed_back += chunks[0].ids[0] < 0 ? 1 : 0; };
  const generate_options options{.max_tokens = 4,
                                 .biases = {{end_token, -100}},
                                 .format = std::make_shared<summing_format>(scripted_vocabulary)};
  EXPECT_EQ(test.llm.generate(ids{1}, options).token_ids, test.plain.sample({1}, options).token_ids);
  EXPECT_EQ(fed_back, 3);
}

TEST(Engine, APrefixThatEndsInsideAPageIsComputedOnceToo) {
  for (const int depth : {1, 2}) {
    rig test({200, 64, 64, 200, 16, 2000}, {.background = false}, depth);
    std::vector<ids> prompts(9, ids(90, 7));
    for (int i = 0; i < 9; ++i) prompts[i].insert(prompts[i].end(), {i, 1});
    const generate_options options{.max_tokens = 3, .ignore_eos = true};
    const std::vector<generation> results = test.llm.generate_batch(prompts, options);
    EXPECT_EQ(test.llm.stats().computed_tokens, 90 + (9 * (2 + 2)));
    for (int i = 0; i < 9; ++i) {
      EXPECT_EQ(results[i].token_ids, test.plain.sample(prompts[i], options).token_ids);
      EXPECT_EQ(results[i].usage.cached_tokens, i == 0 ? 0 : 90);
    }
  }
}

TEST(Engine, ASharedPrefixIsComputedOnce) {
  rig test({200, 64, 64, 200, 16, 2000});
  std::vector<ids> prompts(30, ids(320, 7));
  for (int i = 0; i < 30; ++i) prompts[i].insert(prompts[i].end(), {i / 10, i % 10});
  const std::vector<generation> results = test.llm.generate_batch(prompts, {.max_tokens = 1});
  EXPECT_EQ(test.llm.stats().computed_tokens, 320 + (30 * 2));
  EXPECT_EQ(results.back().usage.cached_tokens, 320);
  EXPECT_EQ(results.back().usage.prompt_tokens, 322);
  EXPECT_EQ(results.back().usage.completion_tokens, 1);
  EXPECT_EQ(test.llm.generate(prompts[0], {.cache_salt = "other"}).usage.cached_tokens, 0);
  EXPECT_EQ(test.llm.generate(prompts[0], {.prompt_logprobs = 0}).usage.cached_tokens, 0);
}

TEST(Engine, SamplesAndBeamsShareTheirPromptEvenWithoutThePrefixCache) {
  rig test({200, 8, 8, 30, 16, 2000}, {.prefix_caching = false, .background = false});
  const ids prompt(322, 7);
  test.llm.generate(prompt, {.max_tokens = 1, .temperature = 1, .n = 8});
  EXPECT_EQ(test.llm.stats().computed_tokens, 320 + (8 * 2));
  EXPECT_EQ(
      test.llm.generate(prompt, {.max_tokens = 9, .ignore_eos = true, .beam_width = 4}).usage.cached_tokens,
      0);
  EXPECT_EQ(test.llm.stats().computed_tokens, 320 + (8 * 2) + 322 + (8 * 4));
  EXPECT_EQ(test.llm.stats().preemptions, 0);
}

TEST(Engine, KeysThatDependOnThePlannedLengthAreSharedOnlyWithinIt) {
  auto script = std::make_unique<scripted_model>(batch_limits{24, 4, 8, 64, 16}, 2);
  script->set_special_length(50);
  engine llm(std::move(script));
  const auto cached = [&](int max_tokens) {
    return llm.generate(ids(40, 1), {.max_tokens = max_tokens}).usage.cached_tokens;
  };
  EXPECT_THAT((std::vector{cached(2), cached(10), cached(11), cached(12), cached(11)}),
              testing::ElementsAre(0, 32, 0, 0, 32));
}

TEST(Engine, SettingsFollowTheirRequestWhenRowsAreReused) {
  rig test({24, 2, 2, 64, 16}, stepped);
  test.script->script = [](auto /*text*/) { return std::vector<float>{0, 0, 0, 0, 0, 1, 0, 2, 0, 0, 0}; };
  request_handle a = test.llm.submit(ids{1}, {.max_tokens = 2});
  request_handle b = test.llm.submit(ids{1}, {.max_tokens = 9, .bad_words = {{7}}});
  request_handle c = test.llm.submit(ids{1}, {.max_tokens = 9});
  EXPECT_EQ(a.get().token_ids, ids(2, 7));
  EXPECT_EQ(b.get().token_ids, ids(9, 5));
  EXPECT_EQ(c.get().token_ids, ids(9, 7));
}

TEST(Engine, AProcessorsInfinityWins) {
  rig test;
  const auto force = [](auto /*made*/, std::span<float> logits) { logits[6] = logits[8] = INFINITY; };
  EXPECT_EQ(test.llm.generate(ids{1}, {.max_tokens = 4, .temperature = 2, .top_p = 0.5F, .processor = force})
                .token_ids,
            ids(4, 6));
}

TEST(Engine, BadRequestsAreRefusedByName) {
  rig test;
  const std::vector<std::pair<generate_options, std::string>> cases{
      {{.max_tokens = 0}, "max_tokens"},
      {{.n = 2}, "greedy"},
      {{.temperature = 1, .n = 100000}, "n is 100000"},
      {{.n = 3, .beam_width = 2}, "beam_width"},
      {{.temperature = 1, .beam_width = 2}, "takes no temperature"},
      {{.beam_width = -1}, "beam_width is -1"},
      {{.stop = {""}}, "stop string"},
      {{.stop = std::vector<std::string>(5000, "a")}, "stop strings is 5000"},
      {{.stop = {"a"}}, "tokenizer"},
      {{.stop_token_ids = {11}}, "stop_token_ids: token id 11"},
      {{.min_tokens = 17}, "min_tokens"},
      {{.repetition_penalty = 0}, "repetition_penalty"},
      {{.biases = {{11, 1}}}, "biases: token id 11"},
      {{.biases = {{1, NAN}}}, "not a number"},
      {{.bad_words = {{}}}, "bad word"},
      {{.logprobs = 1000000}, "logprobs is 1000000"},
      {{.prompt_logprobs = -1}, "prompt_logprobs"}};
  for (const auto& one : cases)
    EXPECT_THAT([&] { test.llm.submit(ids{1}, one.first); }, fails_with(one.second));
  EXPECT_THAT(([&] { test.llm.generate(ids{1}, {.allowed_token_ids = {4}, .bad_words = {{4}}}); }),
              fails_with("forbid them all"));
}

TEST(Engine, LogitsThatAreNotFiniteFailOneRequestAndLoseNoOther) {
  rig test;
  try {
    test.llm.generate_batch(std::vector<ids>{{1}, {10, 10, 10}, {2}});
    FAIL();
  } catch (const batch_error& problem) {
    EXPECT_THAT(problem.what(), testing::HasSubstr("prompt 2 of 3: the model's logits are not finite"));
    EXPECT_FALSE(problem.outcomes()[2].failure);
    EXPECT_EQ(problem.outcomes()[2].result.token_ids, test.plain.sample({2}, {}).token_ids);
  }
}

TEST(Engine, AFullQueueAndADuplicateIdAreRefused) {
  rig test({24, 4, 8, 64, 16}, {.max_requests = 2, .background = false});
  request_handle first = test.llm.submit(ids{1}, {.id = "a"});
  EXPECT_THAT([&] { test.llm.submit(ids{1}, {.id = "a"}); }, fails_with("\"a\""));
  const request_handle second = test.llm.submit(ids{1}, endless);
  EXPECT_THROW(test.llm.submit(ids{1}), queue_full);
  EXPECT_EQ(test.llm.generate_batch(std::vector<ids>(50, {1})).size(), 50);
  first.get();
  EXPECT_NO_THROW(test.llm.submit(ids{1}, {.id = "a"}));
}

TEST(Engine, WhenTheModelFailsEveryWaiterGetsTheError) {
  rig test;
  std::latch submitted(1);
  test.script->on_submit = [&, steps = 0](auto /*chunks*/) mutable {
    submitted.wait();
    if (++steps == 5) throw std::runtime_error("the device is lost");
  };
  std::atomic<int> told = 0;
  generate_options told_by_callback = endless;
  told_by_callback.on_finish = [&](auto, const auto&, const std::exception_ptr& failure) {
    told += failure ? 1 : 0;
  };
  std::vector<request_handle> handles;
  handles.reserve(20);
  for (int i = 0; i < 20; ++i)
    handles.push_back(test.llm.submit(ids{1}, i % 2 == 0 ? endless : told_by_callback));
  submitted.count_down();
  const auto read_all = [&] {
    while (handles[0].next()) {
    }
  };
  EXPECT_THAT(read_all, fails_with("the device is lost"));
  for (request_handle& handle : handles) EXPECT_THAT([&] { handle.get(); }, fails_with("the device is lost"));
  EXPECT_EQ(told, 10);
  EXPECT_THROW(test.llm.submit(ids{1}), engine_stopped);
  EXPECT_THROW(test.llm.generate(ids{1}), engine_stopped);
  EXPECT_TRUE(test.llm.problem());
}

TEST(Engine, AStreamGivesEachSampleInOrderAndEndsOnce) {
  rig test;
  request_handle handle = test.llm.submit(ids{1, 2}, {.max_tokens = 60, .temperature = 1, .n = 3});
  std::vector<completion> seen(3);
  int finishes = 0;
  while (const std::optional<update> news = handle.next()) {
    completion& sample = seen[news->sample];
    sample.token_ids.insert(sample.token_ids.end(), news->token_ids.begin(), news->token_ids.end());
    sample.finish = news->finish.value_or(finish_reason::abort);
    finishes += news->finish ? 1 : 0;
  }
  EXPECT_EQ(finishes, 3);
  EXPECT_TRUE(same_tokens(seen, handle.future().get().samples));
}

TEST(Engine, AReaderMissesNothingBesideOnFinishAndFindsItsIdFreeAtTheFinish) {
  rig test;
  for (int i = 0; i < 200; ++i) {
    request_handle handle = test.llm.submit(
        ids{1}, {.max_tokens = 8, .ignore_eos = true, .on_finish = [](const auto&...) {}, .id = "same"});
    if (i % 2 == 0) handle.get();
    std::size_t tokens = 0;
    for (update news; !news.finish; tokens += news.token_ids.size())
      news = handle.next().value_or(update{.finish = finish_reason::abort});
    ASSERT_EQ(tokens, 8);
  }
}

TEST(Engine, AFailureNeverLooksLikeAnAbort) {
  rig test;
  for (int i = 0; i < 200; ++i)
    EXPECT_THAT(([&] { test.llm.submit(ids{10, 10, 10}).next(); }), fails_with("not finite"));
}

TEST(Engine, OnlyASettingMayMakeALogitInfinite) {
  rig test;
  EXPECT_EQ(test.llm.generate(ids{1}, {.max_tokens = 2, .biases = {{6, INFINITY}}}).token_ids, ids(2, 6));
  rig overflowing;
  overflowing.script->script = [](auto /*text*/) {
    return std::vector<float>(scripted_vocabulary, INFINITY);
  };
  EXPECT_THAT([&] { overflowing.llm.generate(ids{1}); }, fails_with("not finite"));
}

TEST(Engine, ItMayEndWhileABatchWaitsOrACallbackCallsIt) {
  auto test = std::make_unique<rig>();
  test->script->on_submit = [](auto /*chunks*/) { std::this_thread::sleep_for(1ms); };
  engine& llm = test->llm;
  generate_options resubmitting = endless;
  resubmitting.on_finish = [&](const auto&...) { EXPECT_THROW(llm.submit(ids{1}), engine_stopped); };
  llm.submit(ids{1}, resubmitting);
  std::promise<void> started;
  generate_options options = endless;
  options.on_token = [&, first = true](const auto&...) mutable {
    if (std::exchange(first, false)) started.set_value();
  };
  auto batch =
      std::async(std::launch::async, [&] { llm.generate_batch(std::vector<ids>(100, {1}), options); });
  started.get_future().wait();
  EXPECT_NE(std::move(llm).take_model(), nullptr);
  test.reset();
  EXPECT_THROW(batch.get(), engine_stopped);
}

TEST(Engine, BlockedCallbacksStallNobody) {
  rig test;
  std::latch others_done(1);
  std::vector<request_handle> slow;
  slow.reserve(20);
  ids heard;
  for (int i = 0; i < 20; ++i) {
    slow.push_back(test.llm.submit(
        ids{1}, {.max_tokens = 30, .ignore_eos = true, .on_token = [&, i](auto, token_id token) {
                   others_done.wait();
                   if (i == 0) heard.push_back(token);
                 }}));
  }
  int tokens = 0;
  test.llm.submit(ids{2}, {.max_tokens = 100, .ignore_eos = true, .on_token = [&](auto, auto) { ++tokens; }})
      .get();
  EXPECT_EQ(tokens, 100);
  others_done.count_down();
  for (request_handle& handle : slow) handle.get();
  EXPECT_EQ(heard, slow[0].get().token_ids);
}

TEST(Engine, CallbacksMaySubmitAbortAndWait) {
  for (const bool background : {true, false}) {
    rig test({24, 4, 8, 64, 16}, {.background = background});
    test.script->on_submit = [](auto /*chunks*/) { std::this_thread::sleep_for(1ms); };
    generate_options options = endless;
    options.id = "self";
    ids inner;
    options.on_token = [&](auto, auto) {
      test.llm.abort("self");
      if (inner.empty()) inner = test.llm.submit(ids{5}).get().token_ids;
    };
    EXPECT_EQ(test.llm.submit(ids{1}, options).get().finish, finish_reason::abort);
    EXPECT_EQ(inner, test.plain.sample({5}, {}).token_ids);
  }
}

TEST(Engine, ADeadlineEndsARequestWithWhatItHas) {
  rig test({24, 1, 8, 64, 16}, stepped);
  generate_options options = endless;
  options.deadline = std::chrono::steady_clock::now() + 200ms;
  request_handle running = test.llm.submit(ids{1}, options);
  request_handle waiting = test.llm.submit(ids{2}, options);
  test.llm.step();
  const bool in_time = std::chrono::steady_clock::now() < options.deadline;
  std::this_thread::sleep_until(*options.deadline);
  EXPECT_TRUE(running.get().timed_out);
  EXPECT_EQ(running.get().finish, finish_reason::abort);
  EXPECT_GE(running.get().token_ids.size(), in_time ? 1 : 0);
  EXPECT_TRUE(waiting.get().timed_out && waiting.get().token_ids.empty());
}

TEST(Engine, DestructionCancelsAndJoins) {
  for (const bool background : {true, false}) {
    std::vector<request_handle> handles;
    handles.reserve(10);
    std::atomic<int> finished = 0;
    {
      rig test({24, 4, 8, 64, 16}, {.background = background});
      test.script->on_submit = [](auto /*chunks*/) { std::this_thread::sleep_for(5ms); };
      generate_options options = endless;
      options.on_finish = [&](auto, const auto&, const auto&) {
        EXPECT_THROW(test.llm.submit(ids{1}), engine_stopped);
        ++finished;
      };
      for (int i = 0; i < 10; ++i) handles.push_back(test.llm.submit(ids{1}, options));
    }
    EXPECT_EQ(finished, 10);
    for (request_handle& handle : handles) {
      handle.abort();
      EXPECT_EQ(handle.get().finish, finish_reason::abort);
    }
  }
}

TEST(Engine, TheLoopStartsOnceAndThenOwnsTheSteps) {
  rig test({24, 4, 8, 64, 16}, stepped);
  const std::shared_future<generation> result = test.llm.submit(ids{1}).future();
  EXPECT_EQ(result.wait_for(10ms), std::future_status::timeout);
  test.llm.start();
  EXPECT_EQ(result.get().token_ids, test.plain.sample({1}, {}).token_ids);
  EXPECT_THAT([&] { test.llm.start(); }, fails_with("already running"));
  EXPECT_THAT([&] { test.llm.step(); }, fails_with("background"));
}

engine_stats run_soak(const engine_options& options, int depth) {
  rig test({40, 12, 20, 24, 4, 100}, options, depth, 64);
  soak(
      test.llm,
      [&](const ids& prompt, const generate_options& wanted) { return test.plain.run(prompt, wanted); }, 24)
      .run(10000);
  return test.llm.stats();
}

TEST(Engine, ASoakLosesNothing) { EXPECT_EQ(run_soak({}, 2).speculation.drafted_tokens, 0); }

TEST(Engine, ASoakWithAFickleDrafterLosesNothing) {
  for (const int depth : {1, 2}) {
    const drafter_maker drafts = fickle(scripted_drafts({16, 8, 8, 30, 4}), depth);
    const speculation_counts counts = run_soak({.speculation = {.drafts = drafts}}, depth).speculation;
    EXPECT_GT(counts.accepted_tokens, 1000);
    EXPECT_GT(counts.drafted_tokens - counts.accepted_tokens, 1000);
    EXPECT_GT(counts.failures, 100);
  }
}

TEST(Step, AChunkThatWouldReadOrWriteOutOfBoundsIsRefused) {
  scripted_model runner({4, 2, 2, 3, 2}, 1);
  const auto submit = [&](const ids& tokens, int start, const std::vector<int>& pages, int outputs) {
    return [=, &runner] { runner.submit(std::vector<chunk>{{tokens, start, pages, outputs}}); };
  };
  EXPECT_THAT(submit({1, 1, 1}, 0, {0}, 1), fails_with("1 pages and needs 2"));
  EXPECT_THAT(submit({1}, 0, {3}, 1), fails_with("page 3"));
  EXPECT_THAT(submit({1}, 6, {0, 1, 2, 0}, 1), fails_with("position 6"));
  EXPECT_THAT(submit({1}, 0, {0}, 2), fails_with("2 outputs"));
  EXPECT_THAT(submit({1, 1, 1, 1, 1}, 0, {0, 1, 2}, 1), fails_with("5 tokens"));
  EXPECT_THAT(submit({sampled_at(0)}, 0, {0}, 1), fails_with("vocabulary"));
  const ids two{1, 1};
  const std::vector<int> page{0};
  const chunk unchecked{.ids = two, .pages = page, .guesses = 1};
  EXPECT_THAT(([&] { runner.submit({&unchecked, 1}); }), fails_with("1 guesses"));
}

}  // namespace engine_test
