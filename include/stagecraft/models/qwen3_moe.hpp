#pragma once

#include <string_view>
#include <vector>

#include "stagecraft/layers/expert_decoder.hpp"

namespace stagecraft {

/// Qwen3-MoE: Qwen3 with experts in place of some or all MLPs.
struct qwen3_moe : expert_family {
  static constexpr std::string_view model_type = "qwen3_moe";

  static expert_config read(const config& file) {
    const llama_defaults defaults{.num_hidden_layers = 24,
                                  .hidden_size = 2048,
                                  .intermediate_size = 6144,
                                  .vocab_size = 151936,
                                  .max_position_embeddings = 32768,
                                  .num_key_value_heads = 4,
                                  .reads_mlp_bias = false};
    expert_config c(file, llama_config::read(file, defaults), 128, 8);
    c.head_norms = true;
    c.moe_intermediate_size = read_size(file, "moe_intermediate_size", 768, max_width);
    c.norm_topk_prob = file.get("norm_topk_prob", false);
    const int step = file.size("decoder_sparse_step", 1);
    for (int i = 0; i < c.num_hidden_layers; ++i) c.sparse_layers[i] = (i + 1) % step == 0;
    for (const double dense : file.get("mlp_only_layers", std::vector<double>{})) {
      if (dense >= 0 && dense < c.num_hidden_layers) c.sparse_layers[static_cast<int>(dense)] = false;
    }
    c.read_one_window(
        file, file.get("use_sliding_window", false) ? windowed_config::read_window_size(file, 4096) : 0);
    return c;
  }
};

}  // namespace stagecraft
