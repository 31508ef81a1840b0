#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "support/backends.hpp"
#include "support/stepwise.hpp"
#include "support/zoo_fixtures.hpp"

namespace models_test {

using namespace stagecraft;
using namespace stagecraft::test;

/// Not ASSERT_EQ, which would print every value.
testing::AssertionResult same_bits(std::span<const float> got, std::span<const float> wanted, int width) {
  if (got.size() != wanted.size())
    return testing::AssertionFailure() << got.size() << " values for " << wanted.size();
  const auto [a, b] = std::ranges::mismatch(got, wanted);
  if (a == got.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << *a << " for " << *b << " at position " << (a - got.begin()) / width;
}

class Family : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (!problem_with(backend).empty()) GTEST_SKIP() << problem_with(backend);
    options.load_tokenizer = false;
    options.events.on_warning = [](std::string_view text) {
      EXPECT_THAT(std::string(text), testing::HasSubstr("does not use: multi_modal_projector."));
    };
  }

  [[nodiscard]] language_model load_fixture() const { return load_folder(fixture_folder(family), options); }

  /// fp32 is within 1e-4 of the logits' range; 16 bits within 1.5 times transformers' own error.
  void expect_reference_logits(const std::vector<float>& all) const {
    const std::vector<float> expected = expected_floats(family, "logits");
    const auto width = std::ssize(all) / std::ssize(ids);
    std::vector<float> got;
    for (const int position : expected_ints(family, "positions")) {
      got.insert(got.end(), all.begin() + (position * width), all.begin() + ((position + 1) * width));
    }
    if (in_fp32) {
      const auto [low, high] = std::ranges::minmax(expected);
      EXPECT_THAT(got, testing::Pointwise(testing::FloatNear(1e-4F * (high - low)), expected));
    } else {
      EXPECT_LE(rms_difference(got, expected), 1.5 * expected_floats(family, error_name)[0]);
    }
  }

  std::string family = std::get<0>(GetParam());
  std::string backend = std::get<1>(GetParam());
  load_options options = options_for(backend);
  element_type type = options.type.value_or(element_type::f32);
  bool in_fp32 = type == element_type::f32;
  std::string error_name = fmt::format("error_{}", name_of(type));
  std::vector<token_id> ids = expected_ints(family, "token_ids");
};

TEST_P(Family, PrefillMatchesTransformers) { expect_reference_logits(load_fixture().logits(ids)); }

TEST_P(Family, DecodeMatchesTransformers) {
  expect_reference_logits(stepwise_logits(*load_fixture().take_model(), {ids}, [] { return 1; })[0]);
}

TEST_P(Family, ScoresMatchTransformers) {
  const std::vector<float> expected = expected_floats(family, "logprobs");
  const std::vector<float> got = load_fixture().score(ids).logprobs;
  ASSERT_EQ(got.size(), expected.size());
  // A log-probability is a difference of two values, each with a logit's error.
  EXPECT_LE(rms_difference(got, expected), in_fp32 ? 1e-4 : 3 * expected_floats(family, error_name)[0]);
}

TEST_P(Family, GreedyTextFollowsTheLargestLogits) {
  language_model llm = load_fixture();
  std::vector<token_id> text(ids.begin(), ids.begin() + 20);
  const std::vector<token_id> made = llm.generate(text, {.max_tokens = 300, .ignore_eos = true}).token_ids;
  if (in_fp32) {
    EXPECT_THAT(std::span(made).first(32), testing::ElementsAreArray(expected_ints(family, "greedy")));
  }
  text.insert(text.end(), made.begin(), made.end());
  const std::vector<float> logits = llm.logits(text);
  const std::size_t width = llm.info().vocab_size;
  for (std::size_t i = 20; i < text.size(); ++i) {
    const auto row = std::span(logits).subspan((i - 1) * width, width);
    ASSERT_EQ(std::ranges::max_element(row) - row.begin(), text[i]) << i;
  }
}

TEST_P(Family, BitsDependOnNeitherBatchNorChunksNorFusionNorGraphs) {
  language_model llm = load_fixture();
  const int width = llm.info().vocab_size;
  const std::vector<float> alone = llm.logits(ids);
  std::mt19937 random(width);
  const auto expect_same = [&](model& runner, int sequences, int longest_chunk) {
    std::vector<std::vector<token_id>> batch;
    batch.reserve(sequences);
    for (int i = 0; i < sequences; ++i) batch.emplace_back(ids.begin(), ids.end() - (std::ptrdiff_t{i} * 23));
    for (const auto& got :
         stepwise_logits(runner, batch, [&] { return 1 + static_cast<int>(random() % longest_chunk); })) {
      EXPECT_TRUE(same_bits(got, std::span(alone).first(got.size()), width))
          << sequences << " x " << longest_chunk;
    }
  };
  const std::unique_ptr<model> fused = std::move(llm).take_model();
  expect_same(*fused, 12, 1);
  expect_same(*fused, 2, 4);
  expect_same(*fused, 3, 80);
  options.fuse = false;
  const std::unique_ptr<model> unfused = load_fixture().take_model();
  expect_same(*unfused, 1, 1);
  expect_same(*unfused, 2, 100);
  options.fuse = true;
  options.eager = true;
  options.threads = 3;
  expect_same(*load_fixture().take_model(), 2, 1);
}

std::string name_of_case(const testing::TestParamInfo<Family::ParamType>& test) {
  return std::get<0>(test.param) + "_" + std::get<1>(test.param);
}

INSTANTIATE_TEST_SUITE_P(All, Family,
                         testing::Combine(testing::Values("llama", "qwen3", "gpt2"), every_backend()),
                         name_of_case);
// These share the kernels of the three above, so the processor's best instruction set is enough.
INSTANTIATE_TEST_SUITE_P(Zoo, Family,
                         testing::Combine(testing::ValuesIn(zoo_fixtures()),
                                          testing::Values("native", "cpu_float32", "cpu_bfloat16",
                                                          "cpu_float16", "bfloat16", "float16")),
                         name_of_case);

/// Random weights, exact in fp16, that keep activations near 1 and attention far from uniform.
raw_tensors scaled_weights(const config& file, std::mt19937& random) {
  raw_tensors tensors;
  for (const weight_request& request : inspect(file).weights) {
    const float scale =
        request.layout == weight_layout::vector ? 1 : 1.7F / std::sqrt(static_cast<float>(request.columns));
    for (const weight_part& part : request.parts) {
      std::vector<float> values(static_cast<std::size_t>(part.rows) * request.columns);
      for (float& value : values)
        value = std::round(std::uniform_real_distribution(-scale, scale)(random) * 2048) / 2048;
      if (part.name.ends_with("norm.weight"))
        std::ranges::for_each(values, [](float& value) { value = 1 + (std::round(value * 256) / 512); });
      tensors[part.name] = f32_tensor(request.stored_shape(part), values);
    }
  }
  return tensors;
}

class RandomShapes : public testing::TestWithParam<std::tuple<std::string, int>> {};

TEST_P(RandomShapes, AgreeWithTheTwins) {
  const std::string backend = std::get<0>(GetParam());
  if (!problem_with(backend).empty()) GTEST_SKIP() << problem_with(backend);
  const int seed = std::get<1>(GetParam());
  std::mt19937 random(seed);
  const auto pick = [&](const std::vector<int>& choices) {
    return choices[(seed + (random() % 2)) % choices.size()];
  };
  const int kv_heads = pick({1, 2, 3});
  const nlohmann::json settings{{"model_type", seed % 2 == 0 ? "llama" : "qwen3"},
                                {"num_hidden_layers", 1},
                                {"hidden_size", pick({8, 72, 520, 1096, 200})},
                                {"intermediate_size", pick({24, 2504, 136, 6152})},
                                {"vocab_size", pick({17, 4099, 6401, 250})},
                                {"num_attention_heads", kv_heads * std::vector{1, 5, 6, 7, 16, 20}[seed % 6]},
                                {"num_key_value_heads", kv_heads},
                                {"head_dim", std::vector{64, 128, 32, 80, 96, 112, 256}[seed % 7]},
                                {"attention_bias", random() % 2 == 0},
                                {"mlp_bias", random() % 2 == 0},
                                {"tie_word_embeddings", random() % 2 == 0}};
  SCOPED_TRACE(settings.dump());
  const config file = config::from_text(settings.dump(), "test");
  const temporary_folder folder;
  write_safetensors(folder / "model.safetensors", scaled_weights(file, random));
  const safetensors_checkpoint source(folder.path());
  language_model twin = load_weights(file, source, options_for("native"));
  language_model tuned = load_weights(file, source, options_for(backend));

  const int width = twin.info().vocab_size;
  std::vector<token_id> ids(pick({65, 257, 513, 255, 1100}));
  for (token_id& id : ids) id = static_cast<token_id>(random() % width);
  const std::vector<float> prefill = tuned.logits(ids);
  const std::vector<float> expected = twin.logits(ids);
  // Logits are about 1, and about a dozen values in a row are rounded to 11 bits.
  for (std::size_t row = 0; row < ids.size(); ++row) {
    ASSERT_LE(rms_difference(std::span(prefill).subspan(row * width, width),
                             std::span(expected).subspan(row * width, width)),
              12.0 / 2048)
        << row;
  }
  for (const auto& got : stepwise_logits(*std::move(tuned).take_model(),
                                         std::vector(pick({1, 8, 5, 11}), ids), [] { return 1; })) {
    EXPECT_TRUE(same_bits(got, prefill, width));
  }
}

INSTANTIATE_TEST_SUITE_P(Gpu, RandomShapes,
                         testing::Combine(testing::Values("float16"), testing::Range(0, 12)));
INSTANTIATE_TEST_SUITE_P(Cpu, RandomShapes,
                         testing::Combine(testing::Values("cpu_float16"), testing::Range(0, 4)));

}  // namespace models_test
