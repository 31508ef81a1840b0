#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "stagecraft/checkpoint/memory_tensors.hpp"
#include "support/backends.hpp"
#include "support/quantized_fixtures.hpp"
#include "support/stepwise.hpp"

namespace quantized_test {

using namespace stagecraft;
using namespace stagecraft::test;
using nlohmann::json;

load_options quiet(load_options options) {
  options.load_tokenizer = false;
  // One fixture stacks a plain k_proj with its quantised neighbours.
  options.events.on_warning = [](std::string_view text) {
    EXPECT_THAT(std::string(text), testing::HasSubstr("k_proj.weight is not quantised"));
  };
  return options;
}

class Layout : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

/// fp32 is within 1e-4 of the logits' range; 16 bits within 1.5 times transformers' own error.
TEST_P(Layout, MatchesTransformersOnTheDequantisedWeights) {
  const auto& [layout, backend] = GetParam();
  if (!problem_with(backend).empty()) GTEST_SKIP() << problem_with(backend);
  const auto reference = safetensors_checkpoint::from_file(quantized_folder(layout) / "expected.safetensors");
  const std::vector<float> expected = read_floats(reference, "logits");
  const std::vector<float> numbers = read_floats(reference, "token_ids");
  const std::vector<token_id> ids(numbers.begin(), numbers.end());

  language_model llm = load_folder(quantized_folder(layout), quiet(options_for(backend)));
  const element_type type = llm.info().type;
  const std::vector<float> prefill = llm.logits(ids);
  if (type == element_type::f32) {
    const auto [low, high] = std::ranges::minmax(expected);
    EXPECT_THAT(prefill, testing::Pointwise(testing::FloatNear(1e-4F * (high - low)), expected));
  } else {
    EXPECT_LE(rms_difference(prefill, expected),
              1.5 * read_floats(reference, fmt::format("error_{}", name_of(type)))[0]);
  }
  EXPECT_TRUE(stepwise_logits(*std::move(llm).take_model(), {ids}, [] { return 1; })[0] == prefill);
}

INSTANTIATE_TEST_SUITE_P(Quantized, Layout,
                         testing::Combine(testing::ValuesIn(quantized_fixtures()), every_backend()),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

TEST(Quantized, TheModelsTypeIsThatOfItsPlainTensors) {
  const load_options options = quiet({.backend = backend_choice::cpu});
  EXPECT_EQ(measure_folder(quantized_folder("gptq_ordered"), options).type, element_type::f16);
  const std::filesystem::path folder = quantized_folder("fp8_block");
  EXPECT_EQ(load_weights(read_model_config(folder), *open_checkpoint(folder), options).info().type,
            element_type::bf16);
}

TEST(Quantized, AConfigAloneGivesTheCodingsThatItsCheckpointHas) {
  const auto text_of = [](const matrix_coding& coded) {
    return fmt::format("{} {} {} {} {}", coded.coding.format->name, coded.coding.group,
                       coded.coding.has_zeros, name_of(coded.coding.scale_type), coded.order.size());
  };
  for (const std::string& layout : quantized_fixtures()) {
    SCOPED_TRACE(layout);
    const config file = read_model_config(quantized_folder(layout));
    const auto files = open_checkpoint(quantized_folder(layout));
    const quantized_checkpoint source(*files, file);
    const model_outline outline = inspect(file, quiet({}));
    EXPECT_EQ(
        std::ranges::count_if(source.names(), [&](const auto& name) { return source.is_quantized(name); }),
        outline.quantized.size());
    const memory_tensors none;
    const detail::random_codes made(none, outline.quantized);
    for (const auto& [name, matrix] : outline.quantized) {
      EXPECT_EQ(text_of(matrix.coded), text_of(source.coding(name).value())) << name;
      EXPECT_EQ(made.info(name).shape, source.info(name).shape) << name;
      const std::vector<float> values = read_floats(made, name);
      EXPECT_NEAR(rms_difference(values, std::vector<float>(values.size())), 0.02, 0.002) << name;
    }
    const std::vector<token_id> ids{1, 2, 3};
    for (const float logit : load_random(file, quiet({.backend = backend_choice::cpu})).logits(ids))
      ASSERT_TRUE(std::isfinite(logit));
  }
}

TEST(Quantized, InspectWarnsOfAPatternThatItCannotRead) {
  json settings = json::parse(read_file(quantized_folder("int") / "config.json"));
  settings["quantization_config"]["ignore"] = {"re:(?!model)"};
  std::string warnings;
  load_options options;
  options.events.on_warning = [&](std::string_view text) { warnings += text; };
  inspect(config::from_text(settings.dump(), "config"), options);
  EXPECT_THAT(warnings, testing::HasSubstr("re:(?!model)"));
}

struct plain_shape {
  static constexpr int head_dim = 64;
  static constexpr element_type dtype = element_type::bf16;
  static constexpr shape_field fields[] = {{"hidden_size", "64"}};
};
struct int4_shape : plain_shape {
  using formats = format_list<int4_format>;
};
template <class Shape>
struct family_of {
  using shape = Shape;
};
template <class Shape>
using formats_of = typename detail::narrowed<family_of<Shape>, cuda>::type::formats;

static_assert(std::is_same_v<formats_of<plain_shape>, format_list<>>);
static_assert(std::is_same_v<formats_of<int4_shape>, format_list<int4_format>>);

}  // namespace quantized_test
