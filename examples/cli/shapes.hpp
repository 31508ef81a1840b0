#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>

namespace cli {

using json = nlohmann::ordered_json;

/// The configs of the shapes that speed is measured at.
inline const std::map<std::string, json>& shapes() {
  const auto shape = [](const char* family, int layers, int hidden, int heads, int kv_heads, int head_size,
                        int mlp, int vocabulary, bool tied) {
    return json{{"model_type", family},
                {"num_hidden_layers", layers},
                {"hidden_size", hidden},
                {"num_attention_heads", heads},
                {"num_key_value_heads", kv_heads},
                {"head_dim", head_size},
                {"intermediate_size", mlp},
                {"vocab_size", vocabulary},
                {"tie_word_embeddings", tied},
                {"max_position_embeddings", 32768},
                {"dtype", "bfloat16"}};
  };
  // Keys that are left out have the family's defaults.
  const auto published = [](const char* family, const char* settings = "{}") {
    json whole = json::parse(settings);
    whole.update({{"model_type", family}, {"dtype", "bfloat16"}});
    return whole;
  };
  static const std::map<std::string, json> all{
      {"smollm2-135m", shape("llama", 30, 576, 9, 3, 64, 1536, 49152, true)},
      {"qwen3-0.6b", shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, true)},
      {"llama-3.2-1b", shape("llama", 16, 2048, 32, 8, 64, 8192, 128256, true)},
      {"llama-3.1-8b", shape("llama", 32, 4096, 32, 8, 128, 14336, 128256, false)},
      {"llama-3.1-70b", shape("llama", 80, 8192, 64, 8, 128, 28672, 128256, false)},
      {"mistral-7b", shape("mistral", 32, 4096, 32, 8, 128, 14336, 32000, false)},
      {"qwen2.5-7b", shape("qwen2", 28, 3584, 28, 4, 128, 18944, 152064, false)},
      {"qwen3-8b", shape("qwen3", 36, 4096, 32, 8, 128, 12288, 151936, false)},
      {"gemma-2-9b", shape("gemma2", 42, 3584, 16, 8, 256, 14336, 256000, true)},
      {"gemma-3-12b", shape("gemma3_text", 48, 3840, 16, 8, 256, 15360, 262208, true)},
      {"phi-3-14b", shape("phi3", 40, 5120, 40, 10, 128, 17920, 32064, false)},
      {"baichuan2-7b", shape("baichuan", 32, 4096, 32, 32, 128, 11008, 125696, false)},
      {"baichuan2-13b", shape("baichuan", 40, 5120, 40, 40, 128, 13696, 125696, false)},
      {"aquila-7b", published("aquila")},
      {"smollm3-3b", published("smollm3")},
      {"falcon-7b", published("falcon")},
      {"gpt-j-6b", published("gptj")},
      {"gpt-neox-20b", published("gpt_neox")},
      {"cerebras-gpt-6.7b", published("gpt2", R"({"n_layer": 32, "n_embd": 4096, "n_head": 32})")},
      {"starcoder-7b",
       published("gpt_bigcode", R"({"n_layer": 42, "n_embd": 4096, "n_head": 32, "vocab_size": 49152})")},
      {"mpt-7b",
       published("mpt", R"({"n_layers": 32, "d_model": 4096, "n_heads": 32, "vocab_size": 50432})")},
      {"bloom-7b", published("bloom", R"({"n_layer": 30, "n_embed": 4096, "n_head": 32})")},
      {"opt-13b",
       published("opt", R"({"num_hidden_layers": 40, "hidden_size": 5120, "num_attention_heads": 40,
                                       "ffn_dim": 20480})")},
      {"qwen3-30b-a3b",
       published("qwen3_moe", R"({"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": true})")}};
  return all;
}

}  // namespace cli
