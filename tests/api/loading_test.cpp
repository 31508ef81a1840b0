#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include "support/backends.hpp"
#include "support/errors.hpp"
#include "support/pickles.hpp"

namespace loading_test {

using namespace stagecraft;
using namespace stagecraft::test;
using nlohmann::json;

/// A fixture to change.
class checkpoint_copy {
 public:
  explicit checkpoint_copy(const std::string& family) {
    std::filesystem::copy(fixture_folder(family), folder.path());
  }

  void edit(const std::string& file, const json& changes) const {
    json settings = json::parse(read_file(folder / file));
    settings.merge_patch(changes);
    write_file(folder / file, settings.dump());
  }
  void edit_tensors(const auto& change) const {
    raw_tensors tensors = read_tensors(safetensors_checkpoint(folder.path()));
    change(tensors);
    write_safetensors(folder / "model.safetensors", tensors);
  }

  temporary_folder folder;
};

class Loading : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (!problem_with(GetParam()).empty()) GTEST_SKIP() << problem_with(GetParam());
  }
  [[nodiscard]] language_model load(const checkpoint_copy& copy) const {
    return load_folder(copy.folder.path(), options);
  }
  [[nodiscard]] std::vector<float> logits(const checkpoint_copy& copy) const {
    return load(copy).logits(prompt);
  }
  void expect_refusal(const checkpoint_copy& copy, const auto&... texts) const {
    EXPECT_THAT([&] { static_cast<void>(load(copy)); }, fails_with(texts...));
  }

  load_options options = options_for(GetParam());
  std::vector<token_id> prompt{5, 80, 200, 33, 7, 150};
};

TEST_P(Loading, OldAndNewRotarySpellingsAgree) {
  const checkpoint_copy copy("llama");
  const std::vector<float> original = logits(copy);
  json rope = json::parse(read_file(copy.folder / "config.json"))["rope_parameters"];
  const double theta = rope["rope_theta"];
  copy.edit("config.json", {{"rope_parameters", nullptr}});
  copy.edit("config.json", {{"rope_parameters", {{"full_attention", rope}}}});
  EXPECT_TRUE(logits(copy) == original);
  rope.erase("rope_theta");
  copy.edit("config.json", {{"rope_parameters", nullptr}, {"rope_scaling", rope}, {"rope_theta", theta}});
  EXPECT_TRUE(logits(copy) == original);
  copy.edit("config.json", {{"rope_theta", theta * 2}});
  EXPECT_FALSE(logits(copy) == original);
}

TEST_P(Loading, ATiedHeadMayBeStoredOrNot) {
  const checkpoint_copy copy("qwen3");
  const std::vector<float> original = logits(copy);
  copy.edit("config.json", {{"tie_word_embeddings", false}});
  expect_refusal(copy, "lm_head.weight");
  copy.edit_tensors([](raw_tensors& all) { all["lm_head.weight"] = all.at("model.embed_tokens.weight"); });
  EXPECT_TRUE(logits(copy) == original);
  copy.edit("config.json", {{"tie_word_embeddings", true}});
  EXPECT_TRUE(logits(copy) == original);
}

TEST_P(Loading, AStoredHeadCountsEvenIfTheConfigTiesIt) {
  const checkpoint_copy copy("llama");
  const std::vector<float> untied = logits(copy);
  copy.edit("config.json", {{"tie_word_embeddings", true}});
  EXPECT_TRUE(logits(copy) == untied);
  copy.edit_tensors([](raw_tensors& all) { all["model.embed_tokens.weight"] = all.at("lm_head.weight"); });
  const std::vector<float> tied = logits(copy);
  copy.edit_tensors([](raw_tensors& all) { all.erase("model.embed_tokens.weight"); });
  EXPECT_TRUE(logits(copy) == tied);
}

TEST_P(Loading, ScalingThatDependsOnLengthIsChosenForEachRequest) {
  const checkpoint_copy copy("qwen3");
  const std::vector<token_id> ids = expected_ints("qwen3", "token_ids");
  const auto first_logits = [&](int length) {
    std::vector<float> all = load(copy).logits(std::span(ids).first(length));
    all.resize(all.size() / length * 100);
    return all;
  };
  const std::vector<float> plain = first_logits(100);
  copy.edit("config.json", {{"max_position_embeddings", 128},
                            {"rope_parameters", {{"rope_type", "dynamic"}, {"factor", 4}}}});
  EXPECT_TRUE(first_logits(128) == plain);
  EXPECT_FALSE(first_logits(129) == plain);
  language_model llm = load(copy);
  const std::vector<std::vector<token_id>> prompts{{ids.begin(), ids.begin() + 20},
                                                   {ids.begin(), ids.begin() + 120}};
  const generate_options settings{.max_tokens = 40, .ignore_eos = true};
  const std::vector<generation> together = llm.generate_batch(prompts, settings);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(together[i].token_ids, llm.generate(prompts[i], settings).token_ids);
}

TEST_P(Loading, TheBasePrefixIsOptional) {
  const checkpoint_copy copy("gpt2");
  const std::vector<float> original = logits(copy);
  copy.edit_tensors([](raw_tensors& all) {
    raw_tensors bare;
    for (const auto& [name, tensor] : all) bare[name.substr(name.find('.') + 1)] = tensor;
    all = bare;
  });
  EXPECT_TRUE(logits(copy) == original);
}

TEST_P(Loading, AnyEndTokenOfTheGenerationConfigEndsTheText) {
  const checkpoint_copy copy("llama");
  const auto ids = load(copy).generate(prompt, {.max_tokens = 8, .ignore_eos = true}).token_ids;
  ASSERT_NE(ids[0], ids[1]);
  copy.edit("generation_config.json", {{"eos_token_id", {100000, ids[1]}}});
  const generation ended = load(copy).generate(prompt, {.max_tokens = 8});
  EXPECT_THAT(ended.token_ids, testing::ElementsAre(ids[0], ids[1]));
  EXPECT_EQ(ended.finish, finish_reason::stop);
  EXPECT_EQ(ended.text, tokenizer::from_folder(copy.folder.path()).decode({ids.data(), 1}));
  std::filesystem::remove(copy.folder / "generation_config.json");
  copy.edit("config.json", {{"eos_token_id", ids[0]}});
  EXPECT_THAT(load(copy).generate(prompt).token_ids, testing::ElementsAre(ids[0]));
}

TEST_P(Loading, TheHeadSizeIsDividedOutOnlyWhenTheConfigLacksIt) {
  const checkpoint_copy copy("llama");
  json settings = json::parse(read_file(copy.folder / "config.json"));
  settings.update({{"hidden_size", 1024}, {"num_attention_heads", 16}, {"head_dim", 128}});
  const auto query_rows = [&] {
    for (const weight_request& request : inspect(config::from_text(settings.dump(), "config")).weights) {
      if (request.parts[0].name.ends_with("q_proj.weight")) return request.parts[0].rows;
    }
    return 0;
  };
  EXPECT_EQ(query_rows(), 2048);
  settings["head_dim"] = nullptr;
  EXPECT_EQ(query_rows(), 1024);
  settings.erase("head_dim");
  EXPECT_EQ(query_rows(), 1024);
}

TEST_P(Loading, PytorchWeightsGiveTheSameLogits) {
  const checkpoint_copy copy("qwen3");
  const std::vector<float> original = logits(copy);
  write_file(copy.folder / "pytorch_model.bin",
             pickled::legacy_file(read_tensors(safetensors_checkpoint(copy.folder.path()))));
  std::filesystem::remove(copy.folder / "model.safetensors");
  EXPECT_TRUE(logits(copy) == original);
}

TEST_P(Loading, UnusedTensorsAreReportedByName) {
  std::vector<std::string> warnings;
  options.events.on_warning = [&](std::string_view text) { warnings.emplace_back(text); };
  const checkpoint_copy copy("qwen3");
  copy.edit_tensors([](raw_tensors& all) {
    all["lm_head.weight"] = all.at("model.embed_tokens.weight");
    all["model.rotary_emb.inv_freq"] = all["h.0.attn.bias"] = f32_tensor({1}, {1});
  });
  static_cast<void>(load(copy));
  EXPECT_THAT(warnings, testing::IsEmpty());
  copy.edit_tensors(
      [](raw_tensors& all) { all["h.0.c_attn.bias"] = all["score.weight"] = f32_tensor({1}, {1}); });
  static_cast<void>(load(copy));
  EXPECT_THAT(warnings,
              testing::ElementsAre(testing::EndsWith("does not use: h.0.c_attn.bias, score.weight")));
}

TEST_P(Loading, AnAdapterBesideTheWeightsIsPointedOut) {
  std::string warnings;
  options.events.on_warning = [&](std::string_view text) { warnings += text; };
  const checkpoint_copy copy("qwen3");
  write_file(copy.folder / "adapter_config.json", "{}");
  static_cast<void>(load(copy));
  EXPECT_THAT(warnings, testing::HasSubstr("also holds an adapter"));
}

TEST_P(Loading, BansThatAreNotAppliedGetAWarningUnlessTheyAreEmpty) {
  std::string warnings;
  options.events.on_warning = [&](std::string_view text) { warnings += text; };
  const checkpoint_copy copy("qwen3");
  copy.edit("generation_config.json", {{"no_repeat_ngram_size", 0}, {"suppress_tokens", json::array()}});
  static_cast<void>(load(copy));
  EXPECT_EQ(warnings, "");
  copy.edit("generation_config.json", {{"no_repeat_ngram_size", 3}});
  static_cast<void>(load(copy));
  EXPECT_THAT(warnings, testing::HasSubstr("sets no_repeat_ngram_size"));
}

TEST_P(Loading, ACachedPrefixThatHasLeftTheWindowMatchesAColdRun) {
  const checkpoint_copy copy("mistral");
  copy.edit("config.json", {{"sliding_window", 16}});
  options.load_tokenizer = false;
  std::vector<token_id> ids(256);
  for (int i = 0; i < std::ssize(ids); ++i) ids[i] = i * i % 67;
  language_model llm = load(copy);
  llm.generate(ids, {.max_tokens = 1});
  ids.resize(96);
  ids.insert(ids.end(), {5, 4, 3});
  const generate_options settings{.max_tokens = 8, .ignore_eos = true, .logprobs = 2};
  const generation warm = llm.generate(ids, settings);
  EXPECT_EQ(warm.usage.cached_tokens, 64);
  EXPECT_TRUE(warm.logprobs == load(copy).generate(ids, settings).logprobs);
}

// The reference is PEFT in fp32 with the adapter unmerged, so the model's tensors are widened first.
TEST(Adapters, GiveTheLogitsOfPeft) {
  for (const std::string name :
       {"llama-plain", "llama-patterns", "qwen3-embeddings", "qwen3-head", "gpt2-transposed"}) {
    const checkpoint_copy copy(name.substr(0, name.find('-')));
    const safetensors_checkpoint stored(copy.folder.path());
    raw_tensors widened;
    for (const std::string& tensor : stored.names()) {
      const tensor_info info = stored.info(tensor);
      // GPT-2's published checkpoints have no prefix, though its adapters do.
      widened[tensor.substr(tensor.starts_with("transformer.") ? 12 : 0)] =
          f32_tensor(info.shape, detail::read_as_floats(stored, tensor, 0, element_count(info)));
    }
    write_safetensors(copy.folder / "model.safetensors", widened);

    const std::vector<float> expected = read_floats(
        safetensors_checkpoint::from_file(adapter_folder(name) / "expected.safetensors"), "logits");
    const auto last_logits = [&](const std::string& adapter) {
      const std::vector<float> all =
          load_folder(copy.folder.path(), {.backend = backend_choice::native, .adapter = adapter})
              .logits(std::vector<token_id>{5, 80, 200, 33, 7, 150});
      return std::vector<float>(all.end() - std::ssize(expected), all.end());
    };
    const auto [low, high] = std::ranges::minmax(expected);
    EXPECT_THAT(last_logits(adapter_folder(name)),
                testing::Pointwise(testing::FloatNear(1e-4F * (high - low)), expected))
        << name;
    EXPECT_GT(rms_difference(last_logits(""), expected), 1e-3F * (high - low)) << name;
  }
}

TEST_P(Loading, BadSettingsAreNamed) {
  const auto expect = [&](const std::string& family, const json& changes, const auto&... texts) {
    const checkpoint_copy copy(family);
    copy.edit("config.json", changes);
    expect_refusal(copy, texts...);
  };
  expect("llama", {{"model_type", "mamba"}}, "model_type", "mamba", "a family of this build", "llama");
  expect("llama", {{"num_key_value_heads", 3}}, "num_key_value_heads", "divisor of 4");
  expect("llama", {{"num_hidden_layers", 3}}, "model.layers.2.");
  expect("llama", {{"num_hidden_layers", 1000000}}, "num_hidden_layers", "at most");
  expect("llama", {{"vocab_size", 300}}, "lm_head.weight", "[301, 96]", "[300, 96]");
  expect("llama", {{"hidden_act", "mish"}}, "hidden_act", "mish");
  expect("llama", {{"rope_parameters", {{"rope_type", "spiral"}}}}, "rope_type", "spiral");
  expect("llama", {{"sliding_window", 8}}, "sliding_window");
  expect("gpt2", {{"is_causal", false}}, "is_causal");
  expect("qwen3", {{"layer_types", {"full_attention", "sliding_attention"}}}, "layer_types");
  expect("gpt2", {{"scale_attn_by_inverse_layer_idx", true}}, "scale_attn_by_inverse_layer_idx");
}

TEST_P(Loading, MissingAndCutFilesAreNamed) {
  for (const std::string file : {"config.json", "model.safetensors", "tokenizer.json"}) {
    const checkpoint_copy copy("gpt2");
    std::filesystem::resize_file(copy.folder / file, std::filesystem::file_size(copy.folder / file) / 2);
    expect_refusal(copy, file);
    std::filesystem::remove(copy.folder / file);
    expect_refusal(copy, file);
  }
}

TEST_P(Loading, AFileCutWhileItIsReadIsAnError) {
  const checkpoint_copy copy("gpt2");
  options.events.on_progress = [&](const progress&) {
    std::filesystem::resize_file(copy.folder / "model.safetensors", 9000);
  };
  expect_refusal(copy, "model.safetensors");
}

TEST_P(Loading, TooLittleMemoryIsAnErrorAndTheNextLoadWorks) {
  const checkpoint_copy copy("llama");
  options.cache_tokens = 1 << 30;
  expect_refusal(copy, "not enough memory", "a cache of 1073741824 tokens");
  options.cache_tokens = 64;
  options.memory = {[](std::size_t) -> void* { return nullptr; }, [](void*) {}};
  expect_refusal(copy, "out of memory");
  options.memory = {};
  language_model small = load(copy);
  EXPECT_THAT([&] { small.generate(std::vector<token_id>(100, 1)); },
              fails_with("100 tokens", "context of 64"));
  EXPECT_EQ(
      small.generate(std::vector<token_id>(60, 1), {.max_tokens = 50, .ignore_eos = true}).token_ids.size(),
      4);
}

TEST_P(Loading, LogitsThatAreNotFiniteAreAnError) {
  const checkpoint_copy copy("qwen3");
  copy.edit_tensors([](raw_tensors& all) {
    all["model.norm.weight"] = f32_tensor({64}, std::vector(64, std::numeric_limits<float>::quiet_NaN()));
  });
  language_model llm = load(copy);
  EXPECT_THAT([&] { llm.generate(prompt); }, fails_with("not finite"));
  EXPECT_THAT([&] { llm.score(prompt); }, fails_with("not finite"));
}

INSTANTIATE_TEST_SUITE_P(On, Loading, testing::Values("native", "cpu", "bfloat16"),
                         [](const auto& test) { return test.param; });

TEST(Backends, AskingForOneThatCannotRunIsAnError) {
  const auto folder = fixture_folder("llama");
  EXPECT_THROW(load_folder(folder, {.backend = backend_choice::cuda, .device = 99}), error);
  EXPECT_THROW(load_folder(folder, {.device = 99}), error);
  EXPECT_THAT(([&] { load_folder<llama, cpu>(folder, {.backend = backend_choice::cuda}); }),
              fails_with("not in this build"));
  EXPECT_THAT(([&] { load_folder<llama, cpu>(folder, {.backend = backend_choice::native}); }),
              fails_with("native back end is not in this build"));
  for (const instruction_set set : instruction_sets) {
    if (can_run(set)) continue;
    EXPECT_THAT(([&] { load_folder(folder, {.backend = backend_choice::cpu, .instructions = set}); }),
                fails_with("cannot run", std::string(name_of(set))));
  }
  EXPECT_THAT([&] { load_folder<gpt2>(folder); }, fails_with("a family of this build: gpt2"));
}

}  // namespace loading_test
