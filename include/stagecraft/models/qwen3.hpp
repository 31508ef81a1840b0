#pragma once

#include <string_view>

#include "stagecraft/layers/windowed_decoder.hpp"

namespace stagecraft {

/// Qwen3: Llama with a norm on each query and key head.
struct qwen3 : windowed_family {
  static constexpr std::string_view model_type = "qwen3";

  static windowed_config read(const config& file) {
    windowed_config c(llama_config::read(file, {.intermediate_size = 22016,
                                                .vocab_size = 151936,
                                                .max_position_embeddings = 32768,
                                                .num_key_value_heads = 32,
                                                .head_dim = 128,
                                                .reads_mlp_bias = false}));
    c.head_norms = true;
    c.read_later_windows(file);
    return c;
  }
};

}  // namespace stagecraft
