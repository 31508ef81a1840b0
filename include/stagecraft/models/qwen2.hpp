#pragma once

#include <string_view>

#include "stagecraft/layers/windowed_decoder.hpp"

namespace stagecraft {

/// Qwen2 and 2.5: Llama with biases on Q, K and V.
struct qwen2 : windowed_family {
  static constexpr std::string_view model_type = "qwen2";

  static windowed_config read(const config& file) {
    windowed_config c(llama_config::read(file, {.intermediate_size = 22016,
                                                .vocab_size = 151936,
                                                .max_position_embeddings = 32768,
                                                .num_key_value_heads = 32,
                                                .reads_attention_bias = false,
                                                .reads_mlp_bias = false}));
    c.qkv_bias = true;
    c.read_later_windows(file);
    return c;
  }
};

}  // namespace stagecraft
