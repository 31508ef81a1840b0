#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "stagecraft/layers/relative_decoder.hpp"

namespace stagecraft {

/// MPT: ALiBi, and usually no biases.
struct mpt {
  static constexpr std::string_view model_type = "mpt";
  static constexpr std::string_view base_prefix = "transformer.";
  static constexpr std::string_view embeddings = "transformer.wte.weight";

  static relative_config read(const config& file) {
    refuse_unimplemented(file);
    relative_config c(classic_config::read(
        file, {.layers = {"n_layers", 24},
               .hidden = {"d_model", 2048},
               .heads = {"n_heads", 16},
               .intermediate = {""},
               .positions = {"max_seq_len", 2048},
               .vocab_size = 50368,
               .activation_key = "",
               .hidden_act = "gelu",
               .epsilon_key = file.has("norm_eps") ? "norm_eps" : "layer_norm_epsilon"}));
    const double width = read_positive(file, "expansion_ratio", 4) * c.hidden_size;
    if (width < 1 || width > max_width)
      file.reject("expansion_ratio", fmt::format("one that gives a width from 1 to {}", max_width));
    c.intermediate_size = static_cast<int>(width);
    c.attention_bias = c.mlp_bias = c.norm_bias = !file.get("no_bias", true);

    const config attention = file.section("attn_config");
    const std::string type = attention.get("attn_type", "multihead_attention");
    if (type == "multiquery_attention") {
      c.attention.kv_heads = 1;
    } else if (type == "grouped_query_attention") {
      c.read_kv_heads(attention, "kv_n_heads");
    } else if (type != "multihead_attention") {
      attention.reject("attn_type", "multihead_attention, multiquery_attention or grouped_query_attention");
    }
    c.alibi.bias_max = static_cast<float>(read_positive(attention, "alibi_bias_max", 8));
    c.extrapolates = true;
    c.attention_scale = read_unless_null(attention, "softmax_scale", 0);
    if (attention.get("clip_qkv", 0.0) != 0) c.clip_qkv = read_unless_null(attention, "clip_qkv", 0);
    return c;
  }

  static auto operations(const std::derived_from<relative_config> auto& c) {
    return relative_decoder(c, {.embeddings = "wte",
                                .layers = "blocks",
                                .final_norm = "norm_f",
                                .layer = {.attention_norm = "norm_1",
                                          .qkv = "attn.Wqkv",
                                          .output = "attn.out_proj",
                                          .mlp_norm = "norm_2",
                                          .up = "ffn.up_proj",
                                          .down = "ffn.down_proj"}});
  }

 private:
  static void refuse_unimplemented(const config& file) {
    const config attention = file.section("attn_config");
    const config mlp = file.section("ffn_config");
    require_setting(attention, "alibi", true);
    require_setting(attention, "fused_qkv", true);
    require_setting(attention, "sliding_window_size", -1);
    const char* const switches[] = {"prefix_lm", "qk_ln", "qk_gn", "rope"};
    for (const char* key : switches) require_setting(attention, key, false);
    require_unset(attention, "attn_logit_softcapping");
    const char* const extras[] = {"logit_scale", "final_logit_softcapping", "block_overrides"};
    for (const char* key : extras) require_unset(file, key);
    require_unset(mlp, "ffn_hidden_size");
    require_unset(mlp, "ffn_act_fn");
    if (mlp.get("ffn_type", "mptmlp") != "mptmlp") mlp.reject("ffn_type", "mptmlp");
    if (!file.get("norm_type", "layernorm").ends_with("layernorm"))
      file.reject("norm_type", "layernorm or low_precision_layernorm");
  }
};

}  // namespace stagecraft
