#pragma once

#include <string_view>

#include "stagecraft/layers/expert_decoder.hpp"

namespace stagecraft {

/// Mixtral: Mistral with experts in place of each MLP.
struct mixtral : expert_family {
  static constexpr std::string_view model_type = "mixtral";

  static expert_config read(const config& file) {
    const llama_defaults defaults{.intermediate_size = 14336,
                                  .max_position_embeddings = 131072,
                                  .num_key_value_heads = 8,
                                  .rms_norm_eps = 1e-5,
                                  .rope = {.theta = 1e6},
                                  .reads_attention_bias = false,
                                  .reads_mlp_bias = false};
    expert_config c(file, llama_config::read(file, defaults), 8, 2);
    c.block_name = "block_sparse_moe";
    c.names = {.gate = "w1", .up = "w3", .down = "w2"};
    c.read_one_window(file, windowed_config::read_window_size(file, 0));
    return c;
  }
};

}  // namespace stagecraft
