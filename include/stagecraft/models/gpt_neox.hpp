#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/layers/relative_decoder.hpp"

namespace stagecraft {

/// GPT-NeoX and Pythia: part of each head rotates, and the MLP may run beside attention.
struct gpt_neox {
  static constexpr std::string_view model_type = "gpt_neox";
  static constexpr std::string_view base_prefix = "gpt_neox.";
  static constexpr std::string_view embeddings = "gpt_neox.embed_in.weight";

  static relative_config read(const config& file) {
    relative_config c(classic_config::read(file, {.layers = {"num_hidden_layers", 44},
                                                  .hidden = {"hidden_size", 6144},
                                                  .heads = {"num_attention_heads", 64},
                                                  .intermediate = {"intermediate_size", 24576},
                                                  .positions = {"max_position_embeddings", 2048},
                                                  .vocab_size = 50432,
                                                  .activation_key = "hidden_act",
                                                  .hidden_act = "gelu",
                                                  .epsilon_key = "layer_norm_eps",
                                                  .tie_word_embeddings = false}));
    c.attention_bias = file.get("attention_bias", true);
    c.grouped_qkv = true;
    c.parallel_residual = file.get("use_parallel_residual", true);
    c.read_rotary(file, {.part = 0.25, .theta_key = "rotary_emb_base", .part_key = "rotary_pct"});
    return c;
  }

  static auto operations(const std::derived_from<relative_config> auto& c) {
    return relative_decoder(c, {.model = "gpt_neox",
                                .embeddings = "embed_in",
                                .layers = "layers",
                                .final_norm = "final_layer_norm",
                                .layer = {.attention_norm = "input_layernorm",
                                          .qkv = "attention.query_key_value",
                                          .output = "attention.dense",
                                          .mlp_norm = "post_attention_layernorm",
                                          .up = "mlp.dense_h_to_4h",
                                          .down = "mlp.dense_4h_to_h"}});
  }
};

}  // namespace stagecraft
