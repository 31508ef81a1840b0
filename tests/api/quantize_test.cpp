#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "guides/own_format.hpp"
#include "stagecraft/checkpoint/memory_tensors.hpp"
#include "stagecraft/kernels/common/calls.hpp"
#include "support/backends.hpp"
#include "support/errors.hpp"
#include "support/quantized_fixtures.hpp"
#include "support/stepwise.hpp"
#include "support/zoo_fixtures.hpp"

namespace quantize_test {

using namespace stagecraft;
using namespace stagecraft::test;
using testing::ElementsAre;

/// Rounds a matrix whose rows, or else whose columns, are its outputs.
void round_matrix(const weight_format& format, std::vector<float>& values, std::size_t rows,
                  bool transposed) {
  const std::size_t columns = values.size() / rows;
  const coded_rows shape =
      weight_coding{&format, format.group}.shape(1, static_cast<int>(transposed ? rows : columns));
  std::vector<float> room(shape.bytes());
  std::vector<float> line(shape.columns);
  for (std::size_t output = 0; output < (transposed ? columns : rows); ++output) {
    const auto at = [&](std::size_t input) -> float& {
      return values[transposed ? (input * columns) + output : (output * columns) + input];
    };
    for (std::size_t i = 0; i < line.size(); ++i) line[i] = at(i);
    format.quantize(line.data(), shape.placed_at(room.data()));
    decode_row(format, shape.placed_at(room.data()), 0, line.data());
    for (std::size_t i = 0; i < line.size(); ++i) at(i) = line[i];
  }
}

/// The matrices that the docs say are quantised, each rounded on its own.
std::shared_ptr<memory_tensors> rounded_by_hand(const std::string& family, const weight_format& format) {
  const std::unique_ptr<tensor_source> checkpoint = open_checkpoint(fixture_folder(family));
  const bool tied = !checkpoint->contains("lm_head.weight");
  auto all = std::make_shared<memory_tensors>();
  for (const std::string& name : checkpoint->names()) {
    const tensor_info info = checkpoint->info(name);
    const bool is_table = name.ends_with("embed_tokens.weight") || name.ends_with("wte.weight") ||
                          name.ends_with("word_embeddings.weight");
    if (info.shape.size() != 2 || (is_table && !tied) || name.ends_with("wpe.weight") ||
        name.ends_with("mlp.gate.weight"))
      continue;
    const bool is_head = is_table || name == "lm_head.weight";
    std::vector<float> values = detail::read_as_floats(*checkpoint, name, 0, element_count(info));
    round_matrix(is_head && format.bits == 4 ? *format_of<int8_format> : format, values, info.shape[0],
                 family == "gpt2" && !is_head);
    all->add(name, info.shape, std::move(values));
  }
  return all;
}

language_model load_fixture(const std::string& family, load_options options) {
  options.load_tokenizer = false;
  return load_folder(fixture_folder(family), options);
}

class Quantize : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (!problem_with(backend).empty()) GTEST_SKIP() << problem_with(backend);
  }

  std::string family = std::get<0>(GetParam());
  std::string backend = std::get<1>(GetParam());
  load_options options = options_for(backend);
  std::vector<token_id> ids = expected_ints(family, "token_ids");
};

TEST_P(Quantize, GivesTheLogitsOfRoundedWeights) {
  const bool on_gpu = options.backend == backend_choice::cuda;
  for (const weight_format* format :
       {format_of<fp8_format>, format_of<int8_format>, format_of<int4_format>, format_of<guide::squares>}) {
    if (on_gpu && format->name == "squares") continue;
    load_options plain = options;
    plain.extra_weights = {rounded_by_hand(family, *format)};
    const std::vector<float> expected = load_fixture(family, plain).logits(ids);
    load_options coded = options;
    coded.quantize = {.weights = format, .inputs = false};
    const std::vector<float> got = load_fixture(family, coded).logits(ids);
    const auto [low, high] = std::ranges::minmax(expected);
    // The GPU's kernels round a code's value as its loader does.
    EXPECT_LE(rms_difference(got, expected), on_gpu ? 0 : 1e-5 * (high - low)) << format->name;
  }
}

TEST_P(Quantize, BitsDependOnNeitherBatchNorChunks) {
  for (const weight_format* format : {format_of<fp8_format>, format_of<int4_format>}) {
    for (const bool inputs : {false, true}) {
      const bool fp8_cache = inputs && family == "llama" && options.backend != backend_choice::cpu;
      options.quantize = {.weights = format, .inputs = inputs, .fp8_cache = fp8_cache};
      language_model llm = load_fixture(family, options);
      const std::vector<token_id> text(ids.begin(), ids.begin() + 60);
      const std::vector<float> alone = llm.logits(text);
      const std::unique_ptr<model> runner = std::move(llm).take_model();
      std::mt19937 random(1);
      for (const int longest : {1, 9}) {
        const auto chunk_size = [&] { return 1 + static_cast<int>(random() % longest); };
        EXPECT_TRUE(stepwise_logits(*runner, {text, {text.begin(), text.begin() + 20}}, chunk_size)[0] ==
                    alone)
            << format->name << ", inputs " << inputs << ", chunks up to " << longest;
      }
    }
  }
}

// Stacked and paired matrices; transposed ones with a tied head; rows in another order; experts.
INSTANTIATE_TEST_SUITE_P(Families, Quantize,
                         testing::Combine(testing::Values("llama", "gpt2", "bloom", "qwen3_moe"),
                                          testing::Values("native", "cpu_float32", "bfloat16", "float16")),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

TEST(QuantizeOptions, ChooseTheFormatsAndSaveMemory) {
  const config file = config::from_file(fixture_folder("llama") / "config.json");
  const auto with = [&](const quantize_options& quantize) {
    return inspect(file, {.quantize = quantize}).info;
  };
  EXPECT_THAT(with({}).formats, ElementsAre());
  EXPECT_THAT(with({format_of<fp8_format>}).formats, ElementsAre("fp8"));
  EXPECT_THAT(with({format_of<int4_format>}).formats, ElementsAre("int4", "int8"));
  EXPECT_THAT(with({format_of<int4_format>, format_of<int4_format>}).formats, ElementsAre("int4"));
  EXPECT_THAT(with({.head = format_of<int8_format>}).formats, ElementsAre("int8"));
  EXPECT_LT(with({format_of<int4_format>}).memory.weight_bytes, with({}).memory.weight_bytes / 2);
  EXPECT_THAT([&] { with({format_of<guide::squares>}); },
              fails_with("squares is not among this build's formats"));
  EXPECT_THAT([&] { with({format_of<packed_format>}); }, fails_with("pack_weights"));
}

TEST(QuantizeOptions, AnFp8CacheHalvesTheGpusAndIsRefusedByTheCpu) {
  const config file = config::from_file(fixture_folder("llama") / "config.json");
  const auto cache_bytes = [&](bool fp8) {
    return static_cast<double>(inspect(file, {.quantize = {.fp8_cache = fp8}}).info.memory.cache_bytes);
  };
  const config narrow_heads = config::from_file(fixture_folder("qwen3_moe") / "config.json");
  EXPECT_THAT([&] { inspect(narrow_heads, {.quantize = {.fp8_cache = true}}); },
              fails_with("head_dim is 32", "multiple of 64"));
  EXPECT_NEAR(cache_bytes(true) / cache_bytes(false), 0.5, 0.01);
  EXPECT_THAT(
      [] { load_fixture("llama", {.backend = backend_choice::cpu, .quantize = {.fp8_cache = true}}); },
      fails_with("the cpu back end has no FP8 cache"));
}

TEST(QuantizeOptions, AnFp8CacheMovesTheGpusLogitsAsMuchAsItsTwins) {
  if (!gpu_problem().empty()) GTEST_SKIP() << gpu_problem();
  const std::vector<token_id> ids = expected_ints("llama", "token_ids");
  const auto change = [&](load_options options) {
    const std::vector<float> exact = load_fixture("llama", options).logits(ids);
    options.quantize.fp8_cache = true;
    return rms_difference(load_fixture("llama", options).logits(ids), exact);
  };
  EXPECT_NEAR(change(options_for("float16")) / change(options_for("native")), 1, 0.2);
}

TEST(QuantizeOptions, Fp8InputsAreRoundedOnRequestByNativeAndNeverByTheCpu) {
  const std::vector<token_id> ids{5, 8, 2, 13, 7, 15};
  const auto rounds = [&](const std::filesystem::path& folder, const weight_format* format,
                          const char* backend) {
    const auto logits = [&](std::optional<bool> inputs) {
      load_options options = options_for(backend);
      options.load_tokenizer = false;
      options.quantize = {.weights = format, .inputs = inputs};
      return load_folder(folder, options).logits(ids);
    };
    EXPECT_TRUE(logits({}) == logits(false));
    return logits(true) != logits(false);
  };
  EXPECT_TRUE(rounds(fixture_folder("llama"), format_of<fp8_format>, "native"));
  EXPECT_TRUE(rounds(quantized_folder("fp8_channel"), nullptr, "native"));
  EXPECT_FALSE(rounds(fixture_folder("llama"), format_of<int8_format>, "native"));
  EXPECT_FALSE(rounds(fixture_folder("llama"), format_of<fp8_format>, "cpu"));
}

TEST(QuantizeOptions, Fp8InputsMoveTheGpusLogitsAsMuchAsItsTwins) {
  if (!gpu_problem().empty()) GTEST_SKIP() << gpu_problem();
  const std::vector<token_id> ids = expected_ints("llama", "token_ids");
  const auto change = [&](load_options options) {
    options.quantize.weights = format_of<fp8_format>;
    const std::vector<float> exact = load_fixture("llama", options).logits(ids);
    options.quantize.inputs = true;
    return rms_difference(load_fixture("llama", options).logits(ids), exact);
  };
  const double on_gpu = change(options_for("float16"));
  if (on_gpu == 0) GTEST_SKIP() << "this GPU has no FP8 products";
  EXPECT_NEAR(on_gpu / change(options_for("native")), 1, 0.2);
}

TEST(PackedWeights, AreTheDefaultOnlyForLargeHeadsOrInSmallSteps) {
  const auto formats = [](int width, const load_options& options, int vocabulary = 64) {
    const std::string text = fmt::format(
        R"({{"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 1, "vocab_size": {1},
        "hidden_size": {0}, "intermediate_size": {0}, "num_attention_heads": 8}})",
        width, vocabulary);
    return inspect(config::from_text(text, "a shape"), options).info.formats;
  };
  EXPECT_THAT(formats(4096, {.max_batch_tokens = 64}), ElementsAre("packed"));
  EXPECT_THAT(formats(4096, {.max_batch_tokens = 64, .pack_weights = false}), ElementsAre());
  EXPECT_THAT(formats(4096, {.type = element_type::f16, .max_batch_tokens = 64}), ElementsAre());
  EXPECT_THAT(formats(4096, {}), ElementsAre());
  EXPECT_THAT(formats(2048, {}, 32000), ElementsAre("packed"));
  EXPECT_THAT(formats(1024, {}, 32000), ElementsAre());
  EXPECT_THAT(formats(1024, {.max_batch_tokens = 64}), ElementsAre());
}

TEST(PackedWeights, AreNotHeldBesideACopyForAUsersKernel) {
  const config tied = config::from_text(
      R"({"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 1, "vocab_size": 32000,
      "hidden_size": 2048, "intermediate_size": 64, "num_attention_heads": 16, "tie_word_embeddings": true})",
      "a shape");
  load_options options;
  EXPECT_THAT(inspect(tied, options).info.formats, ElementsAre("packed"));
  options.ops.add<dry_run, embedding_call>({"embedding", "mine"},
                                           [](const embedding_call&, const dry_run::step&) {});
  EXPECT_EQ(inspect(tied, options).info.memory, inspect(tied, {.pack_weights = false}).info.memory);
}

TEST(PackedWeights, ChangeNoBitOfAnyFamily) {
  if (!gpu_problem().empty()) GTEST_SKIP() << gpu_problem();
  std::vector<std::string> families = zoo_fixtures();
  families.insert(families.end(), {"llama", "gpt2", "qwen3"});
  for (const std::string& family : families) {
    const auto logits = [&](bool packs) {
      load_options options = options_for("bfloat16");
      options.pack_weights = packs;
      language_model llm = load_fixture(family, options);
      EXPECT_EQ(llm.info().formats.size(), packs ? 1 : 0);
      const std::vector<token_id> ids = expected_ints(family, "token_ids");
      return std::pair(llm.logits(ids), llm.logits(std::vector(ids.begin(), ids.begin() + 5)));
    };
    EXPECT_TRUE(logits(true) == logits(false)) << family;
  }
}

}  // namespace quantize_test
