#pragma once

#include <string_view>

#include "stagecraft/layers/windowed_decoder.hpp"

namespace stagecraft {

/// Mistral: Llama with a window.
struct mistral : windowed_family {
  static constexpr std::string_view model_type = "mistral";

  static windowed_config read(const config& file) {
    windowed_config c(llama_config::read(file, {.intermediate_size = 14336,
                                                .max_position_embeddings = 131072,
                                                .num_key_value_heads = 8,
                                                .reads_attention_bias = false,
                                                .reads_mlp_bias = false}));
    c.read_windows(file, windowed_config::read_window_size(file, 4096), [](int /*layer*/) { return true; });
    return c;
  }
};

}  // namespace stagecraft
