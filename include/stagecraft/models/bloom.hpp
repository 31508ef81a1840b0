#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/layers/relative_decoder.hpp"

namespace stagecraft {

/// BLOOM: ALiBi, and a norm after the embeddings.
struct bloom {
  static constexpr std::string_view model_type = "bloom";
  static constexpr std::string_view base_prefix = "transformer.";
  static constexpr std::string_view embeddings = "transformer.word_embeddings.weight";

  static relative_config read(const config& file) {
    require_setting(file, "apply_residual_connection_post_layernorm", false);
    // With this, transformers leaves out two biases.
    if (file.get("pretraining_tp", 1) > 1) require_setting(file, "slow_but_exact", false);
    relative_config c(classic_config::read(file, {.layers = {"n_layer", 2},
                                                  .hidden = {"n_embed", 64},
                                                  .heads = {"n_head", 8},
                                                  .intermediate = {""},
                                                  .positions = {"seq_length", 2048},
                                                  .vocab_size = 250880,
                                                  .activation_key = ""}));
    c.grouped_qkv = true;
    c.embedding_norm = true;
    c.alibi.bias_max = 8;
    c.extrapolates = true;
    return c;
  }

  static auto operations(const std::derived_from<relative_config> auto& c) {
    return relative_decoder(c, {.embeddings = "word_embeddings",
                                .embedding_norm = "word_embeddings_layernorm",
                                .layer = {.attention_norm = "input_layernorm",
                                          .qkv = "self_attention.query_key_value",
                                          .output = "self_attention.dense",
                                          .mlp_norm = "post_attention_layernorm",
                                          .up = "mlp.dense_h_to_4h",
                                          .down = "mlp.dense_4h_to_h"}});
  }
};

}  // namespace stagecraft
