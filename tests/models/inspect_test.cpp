#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "support/backends.hpp"
#include "support/errors.hpp"
#include "support/zoo_fixtures.hpp"

namespace inspect_test {

using namespace stagecraft;
using namespace stagecraft::test;
using nlohmann::json;
using lines = std::vector<std::string>;

model_outline outline_of(const json& settings) {
  return inspect(config::from_text(settings.dump(), "config"));
}

/// A fixture's config, with some keys replaced. A null stays a null.
json config_of(const std::string& fixture, const std::string& changes = "{}") {
  json settings = json::parse(read_file(fixture_folder(fixture) / "config.json"));
  settings.update(json::parse(changes), true);
  return settings;
}

lines kernels_of(const lowered_stage& stage) {
  lines all;
  for (const lowered_group& group : stage) {
    if (!group.kernels.empty())
      all.push_back(fmt::format("{}: {}", group.name, fmt::join(group.kernels, " ")));
  }
  return all;
}

lines llama_layer(const std::string& attention) {
  return {"rms_norm+linear: linear", attention + ": decode_attention", "linear+add: linear",
          "rms_norm+linear+pair_wise: linear", "linear+add: linear"};
}
lines classic_layer(const std::string& attention) {
  return {"layer_norm+linear: linear", attention + ": decode_attention", "linear+add: linear",
          "layer_norm+linear+element_wise: linear", "linear+add: linear"};
}
lines gemma_layer(const std::string& attention) {
  return {"rms_norm+linear: linear",
          attention + ": decode_attention",
          "linear: linear",
          "rms_norm: norm",
          "add: map",
          "rms_norm+linear+pair_wise: linear",
          "linear: linear",
          "rms_norm: norm",
          "add: map"};
}
lines expert_layer(const std::string& attention) {
  return {"rms_norm+linear: linear", attention + ": decode_attention",
          "linear+add: linear",      "rms_norm: norm",
          "linear: linear",          "route: route",
          "experts: experts",        "add: map"};
}

TEST(Inspect, EachFamilysDecodeLayersHaveTheseKernels) {
  const std::string plain = "attention";
  const std::string rotated = "rotary+attention";
  const std::string normed = "head_norm+rotary+attention";
  lines clipped = classic_layer(plain);
  clipped.insert(clipped.begin() + 1, "element_wise: map");
  const lines post_norm{"linear: linear",   "attention: decode_attention", "linear+add: linear",
                        "layer_norm: norm", "linear+element_wise: linear", "linear+add: linear",
                        "layer_norm: norm"};
  const std::map<std::set<lines>, lines> fixtures_with{
      {{llama_layer(rotated)}, {"llama", "aquila", "baichuan_7b", "mistral", "phi3", "qwen2"}},
      {{llama_layer(plain)}, {"baichuan_13b", "baichuan2"}},
      {{llama_layer(normed)}, {"qwen3", "qwen3_window"}},
      {{llama_layer(rotated), llama_layer(plain)}, {"smollm3"}},
      {{classic_layer(plain)},
       {"gpt2", "gpt2_unscaled", "gpt_bigcode", "gpt_bigcode_heads", "bloom", "falcon_rw", "mpt_options",
        "opt", "opt_bare"}},
      {{classic_layer(rotated)},
       {"gpt_neox", "gpt_neox_serial", "gptj", "falcon_7b", "falcon_11b", "falcon_40b"}},
      {{clipped}, {"mpt"}},
      {{post_norm}, {"opt_350m"}},
      {{gemma_layer(rotated)}, {"gemma2"}},
      {{gemma_layer(normed)}, {"gemma3_text", "gemma3"}},
      {{expert_layer(rotated)}, {"mixtral"}},
      {{expert_layer(normed)}, {"qwen3_moe"}},
      {{expert_layer(normed), llama_layer(normed)}, {"qwen3_moe_mixed"}}};
  lines seen;
  for (const auto& [expected, fixtures] : fixtures_with) {
    for (const std::string& fixture : fixtures) {
      const model_outline outline = outline_of(config_of(fixture));
      ASSERT_EQ(outline.decode.size(), outline.settings["num_hidden_layers"].get<int>() + 2) << fixture;
      std::set<lines> layers;
      for (std::size_t i = 1; i + 1 < outline.decode.size(); ++i)
        layers.insert(kernels_of(outline.decode[i]));
      EXPECT_EQ(layers, expected) << fixture;
      seen.push_back(fixture);
    }
  }
  EXPECT_THAT(seen, testing::IsSupersetOf(zoo_fixtures()));
}

TEST(Inspect, OldAndNewSpellingsAgree) {
  int compared = 0;
  for (const std::string& fixture : zoo_fixtures()) {
    const std::filesystem::path resaved = fixture_folder(fixture) / "resaved.json";
    if (!exists(resaved)) continue;
    EXPECT_EQ(outline_of(config_of(fixture)).settings, inspect(config::from_file(resaved)).settings)
        << fixture;
    ++compared;
  }
  EXPECT_GT(compared, 20);
}

TEST(Inspect, AbsentKeysHaveTheDefaultsOfTransformers) {
  const json all = json::parse(read_file(fixture_folder("defaults.json")));
  ASSERT_GT(all.size(), 15);
  for (const json& spelled : all) {
    const json bare{{"model_type", spelled["model_type"]}};
    EXPECT_EQ(outline_of(bare).settings, outline_of(spelled).settings) << bare;
  }
}

TEST(Inspect, NullIsNotAlwaysAbsence) {
  const auto setting = [](const char* text, const char* key) {
    return outline_of(json::parse(text)).settings[key];
  };
  EXPECT_EQ(setting(R"({"model_type": "mistral"})", "sliding_window"), 4096);
  EXPECT_TRUE(setting(R"({"model_type": "mistral", "sliding_window": null})", "sliding_window").is_null());
  EXPECT_EQ(setting(R"({"model_type": "mistral", "num_key_value_heads": null})", "num_key_value_heads"), 32);
  EXPECT_EQ(
      setting(R"({"model_type": "gemma2", "final_logit_softcapping": null})", "final_logit_softcapping"), 0);
}

TEST(Inspect, WhatChangesTheResultChangesTheDescription) {
  const std::vector<std::pair<std::string, std::string>> changes{
      {"llama", R"({"rope_parameters": {"factor": 4}})"},
      {"llama", R"({"rope_parameters": {"low_freq_factor": 2}})"},
      {"qwen2", R"({"max_window_layers": 0})"},
      {"qwen2", R"({"layer_types": ["sliding_attention", "full_attention"]})"},
      {"smollm3", R"({"no_rope_layers": [0, 1]})"},
      {"phi3", R"({"original_max_position_embeddings": 256})"},
      {"gemma2", R"({"query_pre_attn_scalar": 32})"},
      {"gemma2", R"({"attn_logit_softcapping": null})"},
      {"gemma3_text", R"({"rope_local_base_freq": 100})"},
      {"qwen3_moe", R"({"norm_topk_prob": false})"},
      {"qwen3_moe", R"({"mlp_only_layers": [0]})"},
      {"baichuan_13b", R"({"z_loss_weight": 0})"},
      {"baichuan_7b", R"({"architectures": []})"},
      {"gpt2", R"({"scale_attn_weights": false})"},
      {"gptj", R"({"rotary_dim": 8})"},
      {"gpt_neox", R"({"use_parallel_residual": false})"},
      {"falcon_40b", R"({"num_ln_in_parallel_attn": 1})"},
      {"mpt", R"({"attn_config": {"clip_qkv": 3}})"},
      {"mpt", R"({"attn_config": {"alibi_bias_max": 4}})"},
      {"opt", R"({"_remove_final_layer_norm": true})"}};
  for (const auto& [fixture, change] : changes)
    EXPECT_NE(outline_of(config_of(fixture, change)).settings, outline_of(config_of(fixture)).settings)
        << change;
}

TEST(Inspect, SettingsThatChangeNothingAreTaken) {
  const auto understood = [](const std::string& fixture, const std::string& changes) {
    return outline_of(config_of(fixture, changes)).settings;
  };
  EXPECT_EQ(
      understood("phi3", R"({"sliding_window": null, "layer_types": ["full_attention", "full_attention"]})"),
      understood("phi3", R"({"sliding_window": null})"));
  EXPECT_EQ(understood("mpt", R"({"attn_config": {"clip_qkv": 0}})"),
            understood("mpt", R"({"attn_config": {"clip_qkv": null}})"));
}

TEST(Inspect, OnlyAlibiTakesAContextPastItsConfigs) {
  const auto context_of = [](const std::string& fixture) {
    return inspect(config::from_text(config_of(fixture).dump(), "config"), {.max_context = 9000})
        .info.max_context;
  };
  for (const char* fixture : {"bloom", "falcon_rw", "mpt", "baichuan_13b"})
    EXPECT_EQ(context_of(fixture), 9000);
  for (const char* fixture : {"falcon_7b", "opt", "baichuan_7b"})
    EXPECT_THAT([&] { context_of(fixture); }, fails_with("max_context"));
}

TEST(Inspect, SettingsThatAreWrongOrNotImplementedAreNamed) {
  const std::vector<std::tuple<std::string, std::string, std::string>> refusals{
      {"mpt", R"({"attn_config": {"qk_ln": true}})", "attn_config.qk_ln"},
      {"mpt", R"({"attn_config": {"prefix_lm": true}})", "attn_config.prefix_lm"},
      {"mpt", R"({"attn_config": {"alibi": false}})", "attn_config.alibi"},
      {"mpt", R"({"attn_config": {"attn_type": "other"}})", "attn_config.attn_type"},
      {"mpt", R"({"logit_scale": "inv_sqrt_d_model"})", "logit_scale"},
      {"mpt", R"({"norm_type": "rmsnorm"})", "norm_type"},
      {"mpt", R"({"expansion_ratio": 1e30})", "expansion_ratio"},
      {"bloom", R"({"apply_residual_connection_post_layernorm": true})", "apply_residual_connection"},
      {"opt", R"({"layer_norm_elementwise_affine": false})", "layer_norm_elementwise_affine"},
      {"falcon_40b", R"({"parallel_attn": false})", "parallel_attn"},
      {"falcon_40b", R"({"num_kv_heads": 3})", "num_kv_heads"},
      {"gptj", R"({"rotary_dim": 64})", "rotary_dim"},
      {"gptj", R"({"rotary_dim": 7})", "rotary_dim"},
      {"gpt_neox", R"({"rotary_pct": 2})", "rotary_pct"},
      {"gpt_neox", R"({"rotary_pct": 0.1, "rope_parameters": null})", "rotary_pct"},
      {"mpt", R"({"attn_config": {"alibi_bias_max": 1e-60}})", "alibi_bias_max"},
      {"gemma2", R"({"final_logit_softcapping": 1e60})", "final_logit_softcapping"},
      {"mixtral", R"({"num_hidden_layers": 1024, "num_local_experts": 4096})", "experts in all"},
      {"phi3", R"({"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]})",
       "layer_types"},
      {"gemma2", R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
      {"gemma2", R"({"attn_logit_softcapping": -1})", "attn_logit_softcapping"},
      {"gemma3_text", R"({"attn_logit_softcapping": 50})", "attn_logit_softcapping"},
      {"gemma3", R"({"text_config": {"sliding_window": 0}})", "text_config.sliding_window"},
      {"qwen2", R"({"layer_types": ["full_attention"]})", "layer_types"},
      {"qwen2", R"({"layer_types": ["full_attention", "linear_attention"]})", "layer_types"},
      {"mistral", R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {"smollm3", R"({"no_rope_layers": [1]})", "no_rope_layers"},
      {"mixtral", R"({"num_experts_per_tok": 5})", "num_experts_per_tok"},
      {"mixtral", R"({"num_local_experts": 1})", "num_experts_per_tok"}};
  for (const auto& refusal : refusals) {
    EXPECT_THAT([&] { outline_of(config_of(std::get<0>(refusal), std::get<1>(refusal))); },
                fails_with(std::get<2>(refusal)));
  }
}

/// Of the checkpoint's tensors that the model reads.
std::int64_t parameters_of(const model_outline& outline) {
  std::int64_t total = 0;
  for (const weight_request& request : outline.weights) {
    for (const weight_part& part : request.parts)
      total += std::int64_t{part.arrangement.skipped + part.rows} * request.columns;
  }
  return total;
}

/// Each layer's seven linears are coded. Their scales and zeros take less than a bit for each value.
void expect_quantized(const model_outline& outline, const weight_format& format) {
  EXPECT_EQ(outline.quantized.size(), 7 * outline.settings["num_hidden_layers"].get<int>());
  std::int64_t coded = 0;
  for (const auto& [name, matrix] : outline.quantized) coded += std::int64_t{matrix.rows} * matrix.columns;
  const std::int64_t least_bytes = (2 * (parameters_of(outline) - coded)) + (coded * format.bits / 8);
  EXPECT_THAT(outline.info.formats, testing::Contains(format.name));
  EXPECT_GT(outline.info.memory.weight_bytes, least_bytes);
  EXPECT_LT(outline.info.memory.weight_bytes, least_bytes + (coded / 8));
}

TEST(Inspect, UnderstandsOrRefusesPublishedConfigs) {
  const std::filesystem::path folder = STAGECRAFT_SHARED_DIR "/data/configs";
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << folder << " is not there";
  const auto outline = [&](const std::string& name) {
    return inspect(config::from_file(folder / (name + ".json")), {.pack_weights = false});
  };
  // As transformers counts them, apart from Baichuan. Tied weights are held once, whatever the regime.
  const std::map<std::string, std::int64_t> parameters{
      {"baichuan2-7b-base", (2 * 125'696LL * 4096) + (32LL * 4096 * ((4 * 4096) + (3 * 11008) + 2)) + 4096},
      {"bloom-176b", 176'247'271'424},
      {"falcon-40b", 41'303'293'952},
      {"falcon-7b", 6'921'720'704},
      {"gemma-2-2b-it", 2'614'341'888},
      {"gemma-3-1b-it", 999'885'952},
      {"gpt-neox-20b", 20'554'567'680},
      {"gpt2-xl", 1'557'611'200},
      {"llama-2-7b", 6'738'415'616},
      {"llama-3-8b", 8'030'261'248},
      {"llama-3.1-70b-instruct", 70'553'706'496},
      {"llama-3.2-1b-instruct", 1'235'814'400},
      {"mistral-7b-v0.1", 7'241'732'096},
      {"mixtral-8x7b", 46'702'792'704},
      {"mpt-7b-instruct", 6'649'286'656},
      {"opt-1.3b", 1'315'758'080},
      {"phi-3-mini-128k-instruct", 3'821'079'552},
      {"qwen2.5-0.5b", 494'032'768},
      {"qwen2.5-7b-instruct-awq", 7'615'616'512},
      {"qwen3-1.7b", 1'720'574'976},
      {"qwen3-30b-a3b", 30'532'122'624},
      {"qwen3-32b-fp8", 32'762'123'264},
      {"smollm-1.7b", 1'711'376'384},
      {"wizard-vicuna-30b-gptq", 32'528'943'616}};
  const std::map<std::string, std::string> refused{{"deepseek-r1", "deepseek_v3"}, {"olmo-3-7b", "olmo3"}};
  const std::map<std::string, const weight_format*> formats{
      {"qwen2.5-7b-instruct-awq", format_of<int4_format>},
      {"qwen3-32b-fp8", format_of<fp8_format>},
      {"wizard-vicuna-30b-gptq", format_of<int4_format>}};
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().stem();
    SCOPED_TRACE(name);
    if (refused.contains(name)) {
      EXPECT_THAT([&] { outline(name); }, fails_with(refused.at(name)));
      continue;
    }
    const model_outline found = outline(name);
    EXPECT_EQ(parameters_of(found), parameters.at(name));
    if (formats.contains(name)) {
      expect_quantized(found, *formats.at(name));
      continue;
    }
    const int router_padding = name == "mixtral-8x7b" ? 32 * 8 * 4096 : 0;  // Eight rows are half a tile.
    EXPECT_NEAR(static_cast<double>(found.info.memory.weight_bytes) +
                    (static_cast<double>(found.on_host.weight_bytes) / 2),
                2.0 * (parameters.at(name) + router_padding), 2e5);
  }
  for (const char* name :
       {"llama-3.2-1b-instruct", "llama-3-8b", "llama-2-7b", "qwen3-1.7b", "gpt2-xl", "qwen3-30b-a3b"})
    EXPECT_LT(outline(name).info.memory.arena_bytes, 256 << 20) << name;
  EXPECT_EQ(outline("llama-3.2-1b-instruct").settings["rope_type"], "llama3");
  EXPECT_EQ(outline("phi-3-mini-128k-instruct").settings["rope_type"], "longrope");
  EXPECT_EQ(outline("baichuan2-7b-base").settings["alibi"], false);
  EXPECT_EQ(outline("baichuan2-7b-base").settings["unit_head_rows"], true);
  EXPECT_EQ(outline("gemma-3-1b-it").settings["layers_with_window"].size(), 22);
  EXPECT_TRUE(outline("qwen2.5-0.5b").settings["sliding_window"].is_null());
}

}  // namespace inspect_test
