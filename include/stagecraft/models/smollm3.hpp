#pragma once

#include <string_view>
#include <vector>

#include "stagecraft/layers/windowed_decoder.hpp"

namespace stagecraft {

/// SmolLM3: Llama with some layers that do not rotate.
struct smollm3 : windowed_family {
  static constexpr std::string_view model_type = "smollm3";

  static windowed_config read(const config& file) {
    windowed_config c(llama_config::read(file, {.num_hidden_layers = 36,
                                                .hidden_size = 2048,
                                                .vocab_size = 128256,
                                                .max_position_embeddings = 32768,
                                                .num_attention_heads = 16,
                                                .num_key_value_heads = 4,
                                                .tie_word_embeddings = true,
                                                .rope = {.theta = 2e6}}));
    const auto listed = file.get("no_rope_layers", std::vector<double>{});  // Despite the name, 1 rotates.
    if (file.has("no_rope_layers") && std::ssize(listed) < c.num_hidden_layers)
      file.reject("no_rope_layers", fmt::format("one for each of {} layers", c.num_hidden_layers));
    const int interval = file.size("no_rope_layer_interval", 4);
    for (int i = 0; i < c.num_hidden_layers; ++i)
      c.rotating_layers[i] = listed.empty() ? (i + 1) % interval != 0 : listed[i] != 0;
    c.read_windows(file,
                   file.get("use_sliding_window", false) ? windowed_config::read_window_size(file, 0) : 0,
                   [&](int layer) { return !c.rotating_layers[layer]; });
    return c;
  }
};

}  // namespace stagecraft
