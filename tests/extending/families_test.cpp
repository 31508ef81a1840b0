#include <gmock/gmock.h>

#include <algorithm>
#include <array>

#include "changed_llama.hpp"
#include "guides/granite.hpp"
#include "guides/own_activation.hpp"
#include "stagecraft/api/edits.hpp"
#include "stagecraft/ops/custom.hpp"

namespace stagecraft::test {
namespace {

using testing::ElementsAre;

class OwnFamily : public OnBackend {};

TEST_P(OwnFamily, GraniteMatchesTransformersAndWorksWithTheEngine) {
  language_model llm =
      load_weights<guide::granite>(granite_settings(), *open_checkpoint(fixture_folder("llama")), options);
  expect_recorded_logits(llm, "granite");
  const std::vector<std::vector<token_id>> prompts{{5, 6, 7}, recorded_ids()};
  EXPECT_EQ(llm.generate_batch(prompts)[1].token_ids, llm.generate(prompts[1]).token_ids);
}

TEST_P(OwnFamily, AnActivationIsFusedIntoItsLinear) {
  group_log log;
  options.ranges = &log;
  language_model llm = load_folder<guide::hard_swish_llama>(fixture_folder("llama"), options);
  llm.generate(std::vector{5}, {.max_tokens = 1});
  EXPECT_EQ(log.count("rms_norm+linear+pair_wise"), 2);
  expect_recorded_logits(llm, "hard_swish");
}

INSTANTIATE_TEST_SUITE_P(Cpu, OwnFamily, testing::Values("cpu_float32", "cpu_bfloat16"), backend_name());

struct hip : cuda {
  static constexpr std::string_view name = "hip";
};
struct hpu : native {
  static constexpr std::string_view name = "hpu";
};
struct xpu : native {
  static constexpr std::string_view name = "xpu";
  static constexpr std::string_view vendor = "intel";
  static constexpr std::array<std::string_view, 1> unused_ops = {"rotary"};
};

/// Writes the number of the form that ran.
struct signing {
  static constexpr fixed_string name = "signing";

  static void sign(const op_data& data, float number) {
    std::fill_n(data.output.row<float>(0), data.output.elements(data.rows()), number);
  }
  void operator()(native /*on*/, const op_data& data) const { sign(data, 1); }
  void operator()(xpu /*on*/, const op_data& data) const { sign(data, 2); }
};

struct signing_on_cuda : signing {
  void operator()(cuda /*on*/, const op_data& /*data*/) const {}
};

static_assert(has_form<signing_on_cuda, hip> && !has_form<signing, hip>);

template <class Tag>
language_model load_signed() {
  load_options options;
  options.edits = {replace_ops<hpu, xpu>({0}, [](int /*layer*/) {
    return block<in<"middle">, out<"output">>(custom<"middle", "output", signing>());
  })};
  return load_folder<llama, Tag>(fixture_folder("llama"), options);
}

float signature(language_model llm) {
  return llm.forward(std::vector{5}, {{"output", {0}}}).at("output", 0, 0)[0];
}

TEST(OwnTag, RunsItsOwnFormOrThatOfItsFallback) {
  EXPECT_EQ(signature(load_signed<xpu>()), 2);
  EXPECT_EQ(signature(load_signed<hpu>()), 1);
  EXPECT_EQ(signature(load_signed<native>()), 1);
}

TEST(OwnTag, LeavesOutItsVendorsUnusedOperations) {
  language_model llm = load_folder<llama, xpu>(fixture_folder("llama"));
  EXPECT_EQ(llm.info().backend, "xpu");
  EXPECT_EQ(llm.info().ops.vendor, "intel");
  EXPECT_THAT(llm.info().ops.excluded, ElementsAre("rotary"));
  EXPECT_THAT(llm.info().ops.on_host, ElementsAre("rotary"));
  expect_recorded_logits(llm, "plain");
}

struct tiny_shape {
  static constexpr int head_dim = 64;
  static constexpr element_type dtype = element_type::bf16;
  static constexpr shape_field fields[] = {{"hidden_size", "96"}, {"hidden_act", R"("silu")"}};
};

TEST(Specialised, RefusesAnotherShapeByField) {
  const auto load = [](const nlohmann::json& change) {
    auto settings = nlohmann::json::parse(read_file(fixture_folder("llama") / "config.json"));
    settings.update(change);
    return load_weights<llama, tiny_shape, cpu>(config::from_text(settings.dump(), "other"),
                                                *open_checkpoint(fixture_folder("llama")));
  };
  language_model llm = load(nlohmann::json::object());
  expect_recorded_logits(llm, "plain");
  EXPECT_THAT([&] { load({{"hidden_size", 128}}); }, fails_with("other: hidden_size is 128", "built for 96"));
  EXPECT_THAT([&] { load({{"hidden_act", "relu"}}); }, fails_with("hidden_act", "relu", "silu"));
  EXPECT_THAT([&] { load({{"head_dim", 32}}); }, fails_with("head_dim is 32", "64"));
  EXPECT_THAT([&] { load({{"dtype", "float16"}}); }, fails_with("dtype", "float16", "bfloat16"));
}

TEST(OwnFamilies, ATwinThatWasNotBuiltIsNamed) {
  load_options options;
  options.ops.exclude = {"attention"};
  EXPECT_THAT([&] { load_folder<guide::hard_swish_llama>(fixture_folder("llama"), options); },
              fails_with("attention", "name native"));
}

}  // namespace
}  // namespace stagecraft::test
