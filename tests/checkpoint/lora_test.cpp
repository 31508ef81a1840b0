#include "stagecraft/checkpoint/lora.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <filesystem>
#include <random>
#include <span>
#include <string>
#include <utility>

#include "stagecraft/checkpoint/safetensors.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/safetensors.hpp"

namespace lora_test {

using namespace stagecraft;
using namespace stagecraft::test;
using nlohmann::json;

TEST(lora, merges_to_the_bits_that_peft_gives_however_it_is_read) {
  std::mt19937 random(0);
  for (const auto& [family, adapter] :
       {std::pair("llama", "llama-plain"), std::pair("gpt2", "gpt2-transposed")}) {
    const safetensors_checkpoint base(fixture_folder(family));
    const lora_merge merged(base, adapter_folder(adapter));
    EXPECT_EQ(merged.names(), base.names());
    EXPECT_THAT(merged.unused(), testing::IsEmpty());
    const auto expected = safetensors_checkpoint::from_file(adapter_folder(adapter) / "expected.safetensors");
    const std::string name = expected.names().back();
    const std::string first_rows = read_tensor(expected, name).bytes;
    EXPECT_TRUE(read_tensor(merged, name).bytes.starts_with(first_rows)) << name;
    EXPECT_FALSE(read_tensor(base, name).bytes.starts_with(first_rows)) << name;
    for (int round = 0; round < 200; ++round) {
      const std::size_t offset = random() % first_rows.size();
      std::string part(random() % (first_rows.size() - offset + 1), '\0');
      merged.read(name, offset, std::as_writable_bytes(std::span(part)));
      ASSERT_EQ(part, first_rows.substr(offset, part.size())) << name;
    }
  }
}

TEST(lora, changing_one_of_two_tied_tensors_parts_them) {
  const safetensors_checkpoint base(fixture_folder("qwen3"));
  const raw_tensor tied = read_tensor(base, "model.embed_tokens.weight");
  for (const bool changes_head : {false, true}) {
    const raw_tensors merged =
        read_tensors(lora_merge(base, adapter_folder(changes_head ? "qwen3-head" : "qwen3-embeddings")));
    EXPECT_EQ(merged.at("lm_head.weight") == tied, !changes_head);
    EXPECT_EQ(merged.at("model.embed_tokens.weight") == tied, changes_head);
  }
}

TEST(lora, settings_that_are_not_implemented_are_refused_by_name) {
  const safetensors_checkpoint base(fixture_folder("llama"));
  const temporary_folder folder;
  std::filesystem::copy(adapter_folder("llama-plain"), folder.path());
  const json original = json::parse(read_file(folder / "adapter_config.json"));
  const auto merging = [&](const char* key, const json& value) {
    json settings = original;
    settings[key] = value;
    write_file(folder / "adapter_config.json", settings.dump());
    return [&] { lora_merge(base, folder.path()); };
  };
  const json changes =
      json::parse(R"({"peft_type": "IA3", "use_dora": true, "lora_bias": true, "use_qalora": true,
    "init_lora_weights": "pissa", "layer_replication": [[0, 1]], "trainable_token_indices": [3],
    "alora_invocation_tokens": [1], "target_parameters": ["experts"], "ensure_weight_tying": true,
    "alpha_pattern": {".*_proj": 4}, "rank_pattern": {"q_proj": 2, "self_attn.q_proj": 4}, "not_yet_invented": 1})");
  for (const auto& [key, value] : changes.items())
    EXPECT_THAT(merging(key.c_str(), value), fails_with("adapter_config.json", key));
  EXPECT_THAT(merging("r", 4), fails_with("down_proj.lora_A.weight [2, ", "at rank 4"));
  EXPECT_NO_THROW(merging("not_yet_invented", false)());
  EXPECT_NO_THROW(merging("init_lora_weights", "gaussian")());
}

TEST(lora, tensors_that_do_not_fit_are_named) {
  const safetensors_checkpoint base(fixture_folder("llama"));
  const temporary_folder folder;
  std::filesystem::copy(adapter_folder("llama-plain") / "adapter_config.json", folder.path());
  const auto merging = [&] { return lora_merge(base, folder.path()).unused(); };
  EXPECT_THAT(merging, fails_with("adapter_model.safetensors", "No such file"));

  raw_tensors tensors = read_tensors(
      safetensors_checkpoint::from_file(adapter_folder("llama-plain") / "adapter_model.safetensors"));
  const auto save = [&] { write_safetensors(folder / "adapter_model.safetensors", tensors); };
  tensors["base_model.model.score.weight"] = f32_tensor({1}, {1});
  save();
  EXPECT_THAT(merging(), testing::ElementsAre("base_model.model.score.weight"));
  tensors["base_model.model.model.norm.weight"] = f32_tensor({1}, {1});
  save();
  EXPECT_THAT(merging, fails_with("model.norm.weight has shape [1]", "[96]"));
  tensors.erase("base_model.model.model.layers.0.mlp.down_proj.lora_B.weight");
  save();
  EXPECT_THAT(merging,
              fails_with("no tensor named base_model.model.model.layers.0.mlp.down_proj.lora_B.weight"));

  EXPECT_THAT([&] { lora_merge(base, adapter_folder("gpt2-transposed")); },
              fails_with("fits no tensor", "c_proj"));
  EXPECT_THAT([&] { lora_merge(base, adapter_folder("qwen3-head")); },
              fails_with("do not fit lm_head.weight"));
}

}  // namespace lora_test
