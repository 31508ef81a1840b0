#pragma once

#include <cmath>
#include <concepts>
#include <string_view>

#include "stagecraft/layers/relative_decoder.hpp"

namespace stagecraft {

/// Falcon: a rotation or ALiBi, any number of KV heads, and the MLP beside attention or after it.
struct falcon {
  static constexpr std::string_view model_type = "falcon";
  static constexpr std::string_view base_prefix = "transformer.";
  static constexpr std::string_view embeddings = "transformer.word_embeddings.weight";

  static relative_config read(const config& file) {
    relative_config c(classic_config::read(file, {.layers = {"num_hidden_layers", 32},
                                                  .hidden = {"n_embed", 4544},
                                                  .heads = {"num_attention_heads", 71},
                                                  .intermediate = {"ffn_hidden_size"},
                                                  .positions = {"max_position_embeddings", 2048},
                                                  .vocab_size = 65024,
                                                  .activation_key = "activation",
                                                  .hidden_act = "gelu"}));
    c.attention_bias = c.mlp_bias = file.get("bias", false);
    c.grouped_qkv = true;
    c.parallel_residual = file.get("parallel_attn", true);
    if (file.get("new_decoder_architecture", false)) {
      require_setting(file, "parallel_attn", true);
      c.read_kv_heads(file, "num_kv_heads");
      c.shared_norm = read_size(file, "num_ln_in_parallel_attn", 2, 2) == 1;
    } else {
      require_setting(file, "num_ln_in_parallel_attn", 1);
      if (file.get("multi_query", true)) c.attention.kv_heads = 1;
      c.shared_norm = c.parallel_residual;
    }
    if (file.get("alibi", false)) {
      c.alibi = {.bias_max = 8, .factor = 1 / std::sqrt(static_cast<float>(c.attention.head_size))};
      c.extrapolates = true;
    } else {
      c.read_rotary(file);
      if (c.rope.width != c.attention.head_size) file.reject("partial_rotary_factor", "1 in this family");
    }
    return c;
  }

  static auto operations(const std::derived_from<relative_config> auto& c) {
    const bool two_norms = c.parallel_residual && !c.shared_norm;
    return relative_decoder(c, {.embeddings = "word_embeddings",
                                .layer = {.attention_norm = two_norms ? "ln_attn" : "input_layernorm",
                                          .qkv = "self_attention.query_key_value",
                                          .output = "self_attention.dense",
                                          .mlp_norm = two_norms ? "ln_mlp" : "post_attention_layernorm",
                                          .up = "mlp.dense_h_to_4h",
                                          .down = "mlp.dense_4h_to_h"}});
  }
};

}  // namespace stagecraft
