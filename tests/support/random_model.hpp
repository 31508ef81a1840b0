#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "stagecraft/api/load.hpp"
#include "stagecraft/checkpoint/memory_tensors.hpp"

namespace stagecraft::test {

/// A checkpoint of any config, whose weights are large enough for a wrong head or a doubled bias to show.
struct random_model {
  config file;
  memory_tensors tensors;
  std::vector<token_id> ids = std::vector<token_id>(70);

  explicit random_model(const std::string& json, unsigned seed = 0)
      : file(config::from_text(json, "config")) {
    std::mt19937 random(seed);
    const model_outline outline = inspect(file);
    for (const weight_request& request : outline.weights) {
      const bool is_vector = request.layout == weight_layout::vector;
      std::normal_distribution<float> normal(is_vector ? 0.5F : 0, is_vector ? 0.3F : 0.15F);
      for (const weight_part& part : request.parts) {
        const std::vector<std::int64_t> shape = request.stored_shape(part);
        std::vector<float> values(shape.front() * (is_vector ? 1 : shape.back()));
        for (float& value : values) value = normal(random);
        tensors.add(part.name, shape, values);
      }
    }
    for (token_id& id : ids) id = static_cast<token_id>(random() % outline.info.vocab_size);
  }
};

/// Dense, with ALiBi, and with experts. Each has four layers, and divides among four tensor ranks.
inline std::vector<std::string> divisible_configs() {
  const std::string sizes =
      R"("num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": 150,
      "max_position_embeddings": 256, "intermediate_size": 64, "num_key_value_heads": 2})";
  return {R"({"model_type": "llama", "attention_bias": true, "mlp_bias": true, )" + sizes,
          R"({"model_type": "bloom", )" + sizes,
          R"({"model_type": "mixtral", "num_local_experts": 4, )" + sizes};
}

}  // namespace stagecraft::test
