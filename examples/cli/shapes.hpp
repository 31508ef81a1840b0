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
  static const std::map<std::string, json> all{
      {"smollm2-135m", shape("llama", 30, 576, 9, 3, 64, 1536, 49152, true)},
      {"qwen3-0.6b", shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, true)},
      {"llama-3.2-1b", shape("llama", 16, 2048, 32, 8, 64, 8192, 128256, true)},
      {"llama-3.1-8b", shape("llama", 32, 4096, 32, 8, 128, 14336, 128256, false)}};
  return all;
}

}  // namespace cli
