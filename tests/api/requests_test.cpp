#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "support/backends.hpp"
#include "support/errors.hpp"
#include "support/scripted_model.hpp"
#include "support/soak.hpp"

namespace requests_test {

using namespace stagecraft;
using namespace stagecraft::test;
using ids = std::vector<token_id>;

/// Token 0 ends a text, and tokens 1 to 3 are "on", "e t" and "wo".
class Stops : public testing::Test {
 protected:
  /// The model says the three tokens and ends. Checks that streaming gives the same text.
  generation reply(generate_options options) {
    auto script = std::make_unique<scripted_model>(batch_limits{8, 2, 2, 8, 4}, 2);
    script->script = [](std::span<const token_id> text) {
      std::vector<float> logits(scripted_vocabulary);
      logits[text.size() % 4] = 1;
      return logits;
    };
    const temporary_folder folder;
    write_file(folder / "tokenizer.json",
               R"({"model": {"type": "BPE", "merges": [], "vocab": {"$": 0, "on": 1, "eĠt": 2, "wo": 3}},
                                              "pre_tokenizer": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"}})");
    language_model llm(std::move(script), tokenizer::from_folder(folder.path()), {0});
    const generation whole = llm.generate(ids{0}, options);
    std::string streamed;
    options.on_text = [&](std::string_view text) { streamed += text; };
    llm.generate(ids{0}, options);
    EXPECT_EQ(streamed, whole.text);
    return whole;
  }
};

TEST_F(Stops, AStringMatchesAcrossTokensAndInsideOne) {
  const generation across = reply({.stop = {"ne tw"}});
  EXPECT_EQ(across.text, "o");
  EXPECT_EQ(across.token_ids, (ids{1, 2, 3}));
  EXPECT_EQ(across.finish, finish_reason::stop);
  EXPECT_EQ(reply({.stop = {"t"}}).text, "one ");
  EXPECT_EQ(reply({.stop = {"t", "e "}}).text, "on");
  EXPECT_EQ(reply({.stop = {"ne tw"}, .include_stop = true}).text, "one tw");
}

TEST_F(Stops, TextThatWaitedForAMatchIsReleasedAtTheEnd) {
  EXPECT_EQ(reply({.stop = {"work"}}).text, "one two");
  const generation cut = reply({.max_tokens = 2, .stop = {"two"}});
  EXPECT_EQ(cut.text, "one t");
  EXPECT_EQ(cut.finish, finish_reason::length);
}

TEST_F(Stops, StoppingComesBeforeLengthAndAfterMinTokens) {
  EXPECT_EQ(reply({.max_tokens = 2, .stop = {"t"}}).finish, finish_reason::stop);
  EXPECT_EQ(reply({.stop = {"o"}, .min_tokens = 2}).text, "one tw");
  EXPECT_EQ(reply({.stop_token_ids = {3}}).text, "one t");
  EXPECT_EQ(reply({.stop_token_ids = {3}, .include_stop = true}).text, "one two");
  EXPECT_THAT([&] { reply({.stop = {"\xff"}}); }, fails_with("stop string", "UTF-8"));
}

class Requests : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string problem = problem_with(GetParam()); !problem.empty()) GTEST_SKIP() << problem;
  }
  [[nodiscard]] language_model load() const { return load_folder(fixture_folder("llama"), options); }
  [[nodiscard]] ids start_of_text(int length) const { return {text.begin(), text.begin() + length}; }

  /// transformers' values are in fp32, and a 16-bit run is allowed its own error on top.
  [[nodiscard]] double tolerance() const {
    return load().info().type == element_type::f32 ? 2e-3 : 6 * expected_floats("llama", "error_float16")[0];
  }

  load_options options = options_for(GetParam());
  ids text = expected_ints("llama", "token_ids");
};

TEST_P(Requests, EverySettingGivesWhatAPlainLoopOverTheLogitsGives) {
  options.max_sequences = 20;
  options.max_batch_tokens = 50;
  options.cache_tokens = 640;
  language_model llm = load();
  const plain_loop plain{
      [&](std::span<const token_id> so_far) {
        return llm.forward(so_far, {}, {static_cast<int>(so_far.size()) - 1}).logits.values;
      },
      {0},
      llm.info().max_context};
  random_requests random(text.size(), llm.info().vocab_size);
  std::vector<std::pair<generate_options, request_handle>> requests;
  for (int i = 0; i < 40; ++i) {
    const generate_options settings = random.options(8);
    requests.emplace_back(settings, llm.submit(random.prompt(80), settings));
  }
  for (auto& request : requests) request.second.get();
  for (auto& [settings, handle] : requests) {
    const generation result = handle.get();
    EXPECT_TRUE(same_tokens(result.samples, plain.run(result.prompt_token_ids, settings)));
    if (!settings.logprobs) continue;
    std::vector<double> expected = plain_loop::log_softmax(plain.logits_after(result.prompt_token_ids));
    EXPECT_NEAR(result.logprobs.at(0).logprob, expected[result.token_ids[0]], 1e-4);
    std::ranges::sort(expected, std::greater<>());
    for (int i = 0; i < *settings.logprobs; ++i)
      EXPECT_NEAR(result.logprobs[0].top.at(i).logprob, expected[i], 1e-4);
  }
}

TEST_P(Requests, RulesHoldInEveryRowOfALargeBatch) {
  language_model llm = load();
  generate_options settings{
      .max_tokens = 6, .temperature = 1, .seed = 0, .n = 150, .repetition_penalty = 3, .logprobs = 0};
  const generation together = llm.generate(start_of_text(3), settings);
  settings.n = 1;
  for (const int sample : {0, 63, 64, 149}) {
    settings.seed = sample;
    EXPECT_TRUE(llm.generate(start_of_text(3), settings).logprobs == together.samples[sample].logprobs)
        << sample;
  }
}

TEST_P(Requests, ACachedPrefixChangesNoBit) {
  const generate_options settings{
      .max_tokens = 20, .temperature = 1, .seed = 3, .repetition_penalty = 1.3F, .logprobs = 2};
  language_model llm = load();
  llm.generate(start_of_text(140), {.max_tokens = 1});
  const generation warm = llm.generate(start_of_text(200), settings);
  EXPECT_EQ(warm.usage.cached_tokens, 128);
  EXPECT_TRUE(warm.logprobs == load().generate(start_of_text(200), settings).logprobs);
}

TEST_P(Requests, BeamsAreThoseOfTransformers) {
  const ids expected = expected_ints("llama", "beams");
  const std::vector<float> scores = expected_floats("llama", "beam_scores");
  const generation result =
      load().generate(start_of_text(60), {.max_tokens = 8,
                                          .n = 3,
                                          .beam_width = 4,
                                          .length_penalty = 0.7F,
                                          .stop_token_ids = expected_ints("llama", "beam_stop")});
  for (std::ptrdiff_t i = 0; i < 3; ++i) {
    const auto start = expected.begin() + (8 * i);
    EXPECT_EQ(result.samples[i].token_ids, ids(start, std::find(start, start + 8, -1)));
    EXPECT_NEAR(result.samples[i].score, scores[i], tolerance());
  }
}

TEST_P(Requests, TapsAreTheStatesOfTransformersWhetherFusionHidesThemOrNot) {
  language_model llm = load();
  const forward_result traced = llm.forward(
      text, {{"output", {0}}, {"normed"}, {"mlp.normed"}, {"rotated"}, {"attention.mixed", {1}}}, {299, 70});
  EXPECT_THAT(traced.positions, testing::ElementsAre(70, 299));
  const std::map<std::string, std::span<const float>> taps{
      {"first_layer", traced.at("output", 0, 70)},
      {"second_norm", traced.at("mlp.normed", 1, 70)},
      {"second_attention", traced.at("attention.mixed", 1, 70)},
      {"final_norm", traced.at("normed", -1, 70)}};
  for (const auto& [name, values] : taps)
    EXPECT_THAT(values, testing::Pointwise(testing::FloatNear(tolerance()), expected_floats("llama", name)))
        << name;
  const std::vector<float> logits = llm.logits(text);
  EXPECT_TRUE(std::ranges::equal(traced.logits_at(299), std::span(logits).last(llm.info().vocab_size)));

  EXPECT_THAT([&] { llm.forward(text, {{"nothing"}}); }, fails_with("\"nothing\"", "attended"));
  EXPECT_THAT([&] { llm.forward(text, {{"output", {2}}}); }, fails_with("layer 2"));
  EXPECT_THAT([&] { llm.forward(text, {}, {300}); }, fails_with("position is 300"));
  EXPECT_THAT([&] { static_cast<void>(traced.at("output", 0, 5)); }, fails_with("position 5"));
  if (GetParam() != "native") {
    EXPECT_THAT([&] { llm.forward(text, {{"mlp.gate_up"}}); }, fails_with("gate_up", "load_options::taps"));
  }
  options.taps = {"mlp.gate_up"};
  const forward_result declared = load().forward(text, {{"mlp.gate_up"}});
  EXPECT_EQ(declared.at("mlp.gate_up", 1, 0).size(), 320);
  EXPECT_TRUE(declared.logits.values == logits);
}

TEST_P(Requests, AMemoryLimitIsKeptAndKnownBeforeLoading) {
  const std::filesystem::path folder = fixture_folder("llama");
  options.cache_tokens = 512;
  const memory_need least = measure_folder(folder, options).memory;
  EXPECT_EQ(load().info().memory, least);
  options.cache_tokens = 0;
  options.memory_limit = least.total() + (least.cache_bytes * 10);
  const model_info info = load().info();
  EXPECT_EQ(measure_folder(folder, options).memory, info.memory);
  EXPECT_LE(info.memory.total(), options.memory_limit);
  EXPECT_GT(info.limits.pages, 3 * 8);
  options.memory_limit = least.weight_bytes;
  EXPECT_THAT([&] { static_cast<void>(load()); }, fails_with("not enough memory", "memory_limit"));
}

TEST_P(Requests, ASoakLosesNothing) {
  options.max_sequences = 24;
  options.max_batch_tokens = 100;
  options.cache_tokens = 512;
  options.max_context = 256;
  options.threads = 1;
  language_model llm = load();
  language_model other = load();
  std::mutex turn;
  const auto alone = [&](const ids& prompt, const generate_options& settings) {
    const std::scoped_lock lock(turn);
    return other.generate(prompt, settings).samples;
  };
  soak(llm, alone, 70).run(llm.info().backend == "cuda" ? 10000 : 200);
}

INSTANTIATE_TEST_SUITE_P(On, Requests, testing::Values("native", "cpu_float16", "float16"),
                         [](const auto& test) { return test.param; });

}  // namespace requests_test
