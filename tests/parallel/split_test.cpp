#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "support/errors.hpp"
#include "support/quantized_fixtures.hpp"
#include "support/random_model.hpp"
#include "support/random_requests.hpp"
#include "support/ranks.hpp"
#include "support/zoo_fixtures.hpp"

namespace split_test {

using namespace stagecraft;
using namespace stagecraft::test;

void expect_fixture(const std::string& family, const parallel_options& split,
                    const load_options& options = rank_options()) {
  run_job(split, fixture_loader(family, options),
          [&](language_model& llm) { expect_fixture_logits(llm, family); });
}

int setting_of(const std::string& family, const char* name) {
  return inspect(config::from_file(fixture_folder(family) / "config.json")).settings.at(name);
}

std::vector<std::string> every_fixture() {
  std::vector<std::string> all = zoo_fixtures();
  all.insert(all.end(), {"llama", "qwen3", "gpt2"});
  return all;
}

class EveryFixture : public testing::TestWithParam<std::string> {};

// Each rank has one head, and a stage has one layer.
TEST_P(EveryFixture, MatchesTransformersWhenFullySplit) {
  const int heads = setting_of(GetParam(), "num_attention_heads");
  const int tensor = setting_of(GetParam(), "intermediate_size") % heads == 0 ? heads : 1;
  expect_fixture(GetParam(), {.tensor = tensor, .pipeline = setting_of(GetParam(), "num_hidden_layers")});
}

INSTANTIATE_TEST_SUITE_P(Split, EveryFixture, testing::ValuesIn(every_fixture()),
                         [](const auto& test) { return test.param; });

TEST(Split, SixteenBitsKeepTheirTolerance) {
  for (const char* backend : {"cpu_bfloat16", "cpu_float16"}) {
    for (const auto& [family, ranks] : {std::pair("llama", 4), {"gpt2", 2}, {"bloom", 3}, {"mixtral", 2}}) {
      SCOPED_TRACE(fmt::format("{} {}", family, backend));
      expect_fixture(family, {.tensor = ranks, .overlap = true}, rank_options(backend));
    }
  }
}

TEST(Split, SixteenBitExpertsLoseNoMoreThanOnOneDevice) {
  for (const bool spreads : {false, true}) {
    expect_like_one_device(random_model(divisible_configs().back()), {.tensor = 2, .spread_experts = spreads},
                           rank_options("cpu_float16"));
  }
}

TEST(Split, ALoneRankMakesEveryTransfer) { expect_fixture("mixtral", {}); }

TEST(Split, TwinsRunTheirShares) {
  if (entry_for<llama, native>().build == nullptr) GTEST_SKIP() << "this build has no native back end";
  expect_fixture("mixtral", {.tensor = 2, .pipeline = 2, .spread_experts = true}, rank_options("native"));
  load_options options = rank_options();
  options.ops.exclude = {"linear", "attention", "embedding"};
  expect_fixture("falcon_rw", {.tensor = 2, .pipeline = 2, .overlap = true}, options);
}

TEST(Split, NeitherPipelinesNorOverlapNorFusionChangeABit) {
  const random_model made(divisible_configs().back());
  const auto logits_of = [&](const parallel_options& split, bool fuse = true) {
    load_options options = rank_options("cpu_bfloat16");
    options.fuse = fuse;
    std::vector<float> logits;
    run_job(
        split,
        [&](const parallel_options& own) { return load_parallel(made.file, made.tensors, own, options); },
        [&](language_model& llm) { logits = llm.logits(made.ids); });
    return logits;
  };
  EXPECT_TRUE(logits_of({.pipeline = 3}) ==
              load_weights(made.file, made.tensors, rank_options("cpu_bfloat16")).logits(made.ids));
  EXPECT_TRUE(logits_of({.tensor = 2}) == logits_of({.tensor = 2, .pipeline = 2, .overlap = true}, false));
}

TEST(Split, RandomShapesAndSplitsMatchOneDevice) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    random_requests random(seed, 10);
    parallel_options split{.tensor = random.between(1, 4), .pipeline = random.between(1, 2)};
    split.overlap = split.tensor > 1 && random.one_in(2);
    split.spread_experts = split.tensor > 1 && random.one_in(2);
    const int heads = split.tensor * random.between(1, 3);
    const int kv_heads =
        std::array{1, split.tensor, heads, split.tensor == 4 ? 2 : 1}.at(random.between(0, 3));
    const char* family = std::array{"llama", "phi3", "gpt2", "falcon", "qwen3_moe"}.at(seed % 5);
    const std::string json = fmt::format(
        R"({{"model_type": "{0}", "num_hidden_layers": {1}, "hidden_size": {2}, "num_attention_heads": {3},
        "num_key_value_heads": {4}, "num_kv_heads": {4}, "intermediate_size": {5}, "moe_intermediate_size": {5},
        "num_experts": {6}, "num_experts_per_tok": 2, "vocab_size": {7}, "tie_word_embeddings": {8}, "alibi": true,
        "new_decoder_architecture": true, "bias": true, "mlp_bias": true, "max_position_embeddings": 128}})",
        family, random.between(split.pipeline, 3), 8 * heads, heads, kv_heads,
        split.tensor * random.between(1, 40), 2 * split.tensor, random.between(2, 200), random.one_in(2));
    SCOPED_TRACE(fmt::format("{} x {} of {}", split.tensor, split.pipeline, json));
    const random_model made(json, seed);
    run_job(
        split,
        [&](const parallel_options& own) {
          return load_parallel(made.file, made.tensors, own, rank_options());
        },
        [&](language_model& llm) {
          expect_close(ragged_logits(*std::move(llm).take_model(), made.ids, random.between(1, 30)),
                       load_weights(made.file, made.tensors, rank_options()).logits(made.ids));
        });
  }
}

/// Counts the bytes that are read.
struct counted_tensors final : detail::wrapping_source {
  using wrapping_source::wrapping_source;

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> to) const override {
    bytes += to.size();
    base_.read(name, offset_bytes, to);
  }

  mutable std::atomic<std::size_t> bytes = 0;
};

TEST(Split, EachRankReadsAndHoldsOnlyItsShare) {
  for (const std::string& json : divisible_configs()) {
    const random_model made(json);
    const counted_tensors whole(made.tensors);
    const memory_need alone = load_weights(made.file, whole, rank_options()).info().memory;
    load_options options = rank_options();
    options.events.on_warning = [](std::string_view text) { ADD_FAILURE() << text; };
    const auto load = [&](const parallel_options& own) {
      const counted_tensors source(made.tensors);
      auto llm = load_parallel(made.file, source, own, options);
      // Beyond a quarter are the norms, the routers, and an unequal part of the vocabulary.
      EXPECT_LT(source.bytes, 0.3 * static_cast<double>(whole.bytes)) << json;
      return llm;
    };
    run_job({.tensor = 2, .pipeline = 2}, load, [&](language_model& llm) {
      EXPECT_LT(llm.info().memory.weight_bytes, 0.3 * static_cast<double>(alone.weight_bytes));
      EXPECT_LT(llm.info().memory.cache_bytes, 0.3 * static_cast<double>(alone.cache_bytes));
    });
  }
}

TEST(Split, AnAdapterIsMergedIntoEachShare) {
  load_options options = rank_options();
  options.adapter = adapter_folder("llama-plain");
  const std::vector<token_id> ids{5, 300, 17, 160, 2, 99};
  run_job({.tensor = 2}, fixture_loader("llama", options), [&](language_model& llm) {
    expect_close(llm.logits(ids), load_folder(fixture_folder("llama"), options).logits(ids));
  });
}

TEST(Split, QuantisedCheckpointsMatchTransformers) {
  for (const std::string& layout : quantized_fixtures()) {
    SCOPED_TRACE(layout);
    const auto reference =
        safetensors_checkpoint::from_file(quantized_folder(layout) / "expected.safetensors");
    const std::vector<float> ids = read_floats(reference, "token_ids");
    run_job(
        {.tensor = 2, .spread_experts = layout == "awq_experts"},
        [&](const parallel_options& own) {
          return load_parallel(quantized_folder(layout).string(), own, rank_options());
        },
        [&](language_model& llm) {
          EXPECT_FALSE(llm.info().formats.empty());
          expect_close(llm.logits(std::vector<token_id>(ids.begin(), ids.end())),
                       read_floats(reference, "logits"));
        });
  }
}

TEST(Split, QuantisingAtLoadLosesNoMoreThanOnOneDevice) {
  load_options options = rank_options();
  options.quantize = {.weights = format_of<int8_format>, .inputs = false};
  for (const std::string& json : divisible_configs())
    expect_like_one_device(random_model(json), {.tensor = 2}, options);
}

TEST(Split, NoShareCutsAGroup) {
  communicator ranks(thread_transport::make(1).front(), std::chrono::seconds(20));
  const config file =
      config::from_text(R"({"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 384,
      "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}})",
                        "config");
  const model_share half{.peers = std::make_shared<host_exchange>(ranks, rank_grid{}), .tensor_ranks = 2};
  EXPECT_THAT([&] { inspect(file, {.share = half}); },
              fails_with("down_proj", "groups of 128", "would hold 192"));
}

}  // namespace split_test
