#include <gmock/gmock.h>

#include <cmath>
#include <memory>

#include "changed_llama.hpp"
#include "guides/causal_convolution.hpp"
#include "guides/own_attention.hpp"
#include "stagecraft/api/draft_model.hpp"
#include "stagecraft/checkpoint/memory_tensors.hpp"
#include "stagecraft/engine/ngram_lookup.hpp"
#include "stagecraft/models/llama.hpp"

namespace stagecraft::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

config llama_file() { return config::from_file(fixture_folder("llama") / "config.json"); }

model_edit linear_mlp(const std::vector<int>& layers, int width = 96, const std::string& name = "mlp") {
  return replace_ops(layers, [width, name](int /*layer*/) {
    return block<in<"middle">, out<"mlp.down">>(linear<"middle", "mlp.down">(weights()[name], width));
  });
}

class Edits : public OnBackend {
 protected:
  void add_convolution() {
    options.edits = {guide::with_convolution<guide::causal_convolution>({})};
    options.extra_weights = {open_safetensors(change_file("convolution.safetensors"))};
  }
};

TEST_P(Edits, AConvolutionWithOnlyANativeFormMatchesPyTorch) {
  add_convolution();
  language_model llm = load_llama();
  expect_recorded_logits(llm, "convolved");
  EXPECT_EQ(std::ranges::count(llm.info().ops.on_host, "causal_convolution"), on_twin() ? 0 : 1);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_P(Edits, TheEngineCarriesEachSequencesState) {
  add_convolution();
  expect_engine_carries_state(options);
}

TEST_P(Edits, StateTurnsSpeculationOffAndCannotDraft) {
  load_options stateless = options;
  add_convolution();
  stateless.engine.speculation.drafts = draft_model([this] { return load_llama(); });
  EXPECT_THAT([&] { load_folder<llama>(fixture_folder("llama"), stateless); },
              fails_with("draft model", "keeps state"));
  options.engine.speculation.drafts = ngram_lookup(1);
  language_model llm = load_llama();
  llm.generate(recorded_ids(), {.max_tokens = 30, .ignore_eos = true});
  EXPECT_EQ(llm.stats().speculation.drafted_tokens, 0);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("speculation is off")));
}

TEST_P(Edits, AReplacementDropsTheOperationsAndWeightsThatItMakesIdle) {
  const std::size_t whole = measure_folder<llama>(fixture_folder("llama"), options).memory.weight_bytes;
  const auto extra = std::make_shared<memory_tensors>();
  extra->add("mlp.weight", {96, 96},
             read_floats(*open_safetensors(change_file("mlp.safetensors")), "mlp.weight"));
  options.edits = {linear_mlp({1})};
  options.extra_weights = {extra};
  language_model llm = load_llama();
  expect_recorded_logits(llm, "linear_mlp");
  EXPECT_LT(llm.info().memory.weight_bytes, whole);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("model.layers.1.mlp.gate_proj.weight")));
}

TEST_P(Edits, AnAttentionVariantServesOneLayer) {
  options.edits = {guide::with_short_memory(llama::read(llama_file()), {0}, 20)};
  language_model llm = load_llama();
  expect_recorded_logits(llm, "short_memory");
}

TEST_P(Edits, ExtraWeightsTakeThePlaceOfTheCheckpoints) {
  const auto extra = std::make_shared<memory_tensors>();
  extra->add("model.norm.weight", {96}, std::vector<float>(96));
  options.extra_weights = {extra};
  EXPECT_THAT(load_llama().logits(std::vector{5, 6}), testing::Each(0));
}

TEST_P(Edits, AddedWeightsLeaveTheNumberFormatAlone) {
  options.type.reset();
  const element_type usual = load_llama().info().type;
  const auto extra = std::make_shared<memory_tensors>();
  extra->add("a.weight", {96, 96}, std::vector<float>(std::size_t{96} * 96));
  extra->add("lm_head.weight", {301, 96}, std::vector<float>(std::size_t{301} * 96));
  options.extra_weights = {extra};
  options.edits = {linear_mlp({0}, 96, "a")};
  EXPECT_EQ(load_llama().info().type, usual);
}

TEST_P(Edits, ATapGivesTheEditedKey) {
  const std::vector ids{5, 6};
  const std::vector<float> plain = load_llama().forward(ids, {{"output", {0}}}).keys.at(0).values;
  add_convolution();
  const forward_result edited = load_llama().forward(ids, {{"output", {0}}, {"unedited", {0}}});
  ASSERT_EQ(edited.keys.size(), 2);
  EXPECT_EQ(edited.keys[0].values, plain);
  EXPECT_EQ(edited.keys[1].key, "output");
  EXPECT_NE(edited.keys[1].values, plain);
}

TEST_P(Edits, MistakesAreNamed) {
  const auto load = [&] { static_cast<void>(load_llama()); };
  options.edits = {linear_mlp({2})};
  EXPECT_THAT(load, fails_with("layer 2", "mlp.down"));
  options.edits = {linear_mlp({0}, 64)};
  EXPECT_THAT(load, fails_with("mlp.down", "64", "96"));
  options.edits = {linear_mlp({0})};
  EXPECT_THAT(load, fails_with("mlp.weight"));
  options.edits = {replace_ops(
      {1}, [](int /*layer*/) { return block<in<"middle">, out<"qkv">>(element_wise<"middle", "qkv">()); })};
  EXPECT_THAT(load, fails_with("\"middle\"", "layer 1", "attention.normed, hidden, qkv"));
  add_convolution();
  const auto extra = std::make_shared<memory_tensors>();
  extra->add("conv.1.weight", {96, 4}, std::vector<float>(std::size_t{96} * 4));
  options.extra_weights.push_back(extra);
  EXPECT_THAT(load, fails_with("conv.1.weight", "[96, 4]", "[96, 1, 4]"));
  EXPECT_THAT([&] { extra->add("x", {2, 2}, {1}); }, fails_with("x", "[2, 2]", "1 values"));
}

INSTANTIATE_TEST_SUITE_P(All, Edits, testing::Values("native", "cpu_float32", "cpu_bfloat16", "bfloat16"),
                         backend_name());

TEST(Inspect, ShowsWhatRunsOnTheHost) {
  load_options options;
  options.edits = {guide::with_convolution<guide::causal_convolution>({1})};
  const model_outline outline = inspect<llama>(llama_file(), options);
  const auto on_host = [](const lowered_group& group) { return group.on_host; };
  EXPECT_TRUE(std::ranges::none_of(outline.decode[1], on_host));
  const auto group = std::ranges::find_if(outline.decode[2], on_host);
  ASSERT_NE(group, outline.decode[2].end());
  EXPECT_THAT(group->kernels, ElementsAre("to_host", "causal_convolution", "from_host"));
  EXPECT_THAT(outline.info.ops.on_host, Contains("causal_convolution"));
}

/// Its own kernel adds 1, so that a result shows which form ran.
template <bool OnlyAtOneToken>
struct doubling {
  static constexpr fixed_string name = "doubling";
  static constexpr bool swaps_only_at_one_token = OnlyAtOneToken;

  float operator()(float x) const { return 2 * x; }
  void operator()(cpu /*on*/, const op_data& data) const {
    for (std::size_t i = 0; i < data.output.elements(data.rows()); ++i)
      data.output.row<float>(0)[i] = (2 * data.inputs[0].row<float>(0)[i]) + 1;
  }
};

class CompileMode : public testing::Test {
 protected:
  template <bool OnlyAtOneToken>
  void use() {
    options.edits = {replace_ops({0}, [](int /*layer*/) {
      return block<in<"middle">, out<"mlp.down">>(linear<"middle", "plain">(weights()["mlp"], 96),
                                                  custom<"plain", "mlp.down", doubling<OnlyAtOneToken>>());
    })};
    const auto zeros = std::make_shared<memory_tensors>();
    zeros->add("mlp.weight", {96, 96}, std::vector<float>(std::size_t{96} * 96));
    options.extra_weights = {zeros};
    options.ranges = &log;
    options.engine.background = false;
  }

  /// 1 from the operation's own kernel, and 0 from its portable form.
  float result(int tokens) {
    return load_folder<llama>(fixture_folder("llama"), options)
        .forward(std::vector<token_id>(tokens, 7), {{"mlp.down", {0}}})
        .at("mlp.down", 0, 0)[0];
  }

  bool fuses() {
    log.names.clear();
    load_folder<llama>(fixture_folder("llama"), options).generate(std::vector{7, 8}, {.max_tokens = 1});
    return log.count("linear+doubling") > 0;
  }

  load_options options = options_for("cpu_float32");
  group_log log;
};

TEST_F(CompileMode, SwapsAKernelForItsPortableFormWhichFuses) {
  use<false>();
  EXPECT_EQ(result(3), 1);
  EXPECT_FALSE(fuses());
  options.ops.enter_compile_mode();
  options.ops.enter_compile_mode();
  EXPECT_EQ(result(3), 0);
  EXPECT_TRUE(fuses());
  options.ops.leave_compile_mode();
  EXPECT_EQ(result(3), 1);
  options.ops.leave_compile_mode();
  EXPECT_EQ(result(1), 1);
}

TEST_F(CompileMode, SomeOperationsSwapOnlyAtOneToken) {
  use<true>();
  options.ops.enter_compile_mode();
  EXPECT_EQ(result(1), 0);
  EXPECT_EQ(result(2), 1);
  EXPECT_EQ(result(20), 1);

  options.max_batch_tokens = 4;
  const forward_result stored = load_folder<llama>(fixture_folder("llama"), options)
                                    .forward(std::vector<token_id>(5, 7), {{std::string(tap::stored_keys)}});
  EXPECT_EQ(stored.keys.back().values, stored.logits.values);
  EXPECT_EQ(stored.at("mlp.down", 0, 3)[95], 1);
  EXPECT_EQ(stored.at("mlp.down", 0, 4)[0], 0);
}

TEST_F(CompileMode, ABackEndWithoutAFormRunsThePortableOne) {
  use<false>();
  options.backend = backend_choice::native;
  EXPECT_EQ(result(3), 0);
}

}  // namespace
}  // namespace stagecraft::test
