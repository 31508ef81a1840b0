#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/layers/classic_layer.hpp"
#include "stagecraft/layers/decoder.hpp"
#include "stagecraft/layers/when.hpp"

namespace stagecraft {

struct opt_config : classic_config {
  bool do_layer_norm_before = true;
  bool final_norm = true;
  int word_embed_proj_dim = 0;

  void describe(auto& all) const {
    classic_config::describe(all);
    all["do_layer_norm_before"] = do_layer_norm_before;
    all["final_norm"] = final_norm;
    all["word_embed_proj_dim"] = word_embed_proj_dim;
  }
};

/// OPT: GPT-2 with ReLU and other names. The 350m model has its norms after each residual, and embeddings
/// narrower than its layers.
struct opt {
  static constexpr std::string_view model_type = "opt";
  static constexpr std::string_view base_prefix = "model.";
  static constexpr std::string_view embeddings = "model.decoder.embed_tokens.weight";

  static opt_config read(const config& file) {
    require_setting(file, "layer_norm_elementwise_affine", true);
    opt_config c{classic_config::read(file, {.layers = {"num_hidden_layers", 12},
                                             .hidden = {"hidden_size", 768},
                                             .heads = {"num_attention_heads", 12},
                                             .intermediate = {"ffn_dim", 3072},
                                             .positions = {"max_position_embeddings", 2048},
                                             .vocab_size = 50272,
                                             .hidden_act = "relu",
                                             .epsilon_key = ""})};
    c.attention_bias = c.mlp_bias = file.get("enable_bias", true);
    c.do_layer_norm_before = file.get("do_layer_norm_before", true);
    c.final_norm = c.do_layer_norm_before && !file.get("_remove_final_layer_norm", false);
    c.word_embed_proj_dim = read_size(file, "word_embed_proj_dim", c.hidden_size, max_width);
    return c;
  }

  static auto operations(const std::derived_from<opt_config> auto& c) {
    const weights w = weights()["model.decoder"];
    const auto projects = c.word_embed_proj_dim != c.hidden_size;
    constexpr int unused_positions = 2;
    return decoder_with_ending(
        c,
        sequence(embedding<"tokens", "stored_words">(w["embed_tokens"], c.vocab_size, c.word_embed_proj_dim),
                 when<"stored_words", "words">(
                     projects, linear<"stored_words", "words">(w["project_in"], c.hidden_size)),
                 position_embedding<"tokens", "places">(w["embed_positions"], c.max_position_embeddings,
                                                        c.hidden_size, unused_positions),
                 add<"words", "places", "embedded">()),
        [&](int i) { return layer<"hidden", "output">(c, w["layers"][i]); },
        when<"last", "final">(c.final_norm, classic_norm<"last", "final">(c, w["final_layer_norm"])),
        when<"final", "normed">(projects, linear<"final", "normed">(w["project_out"], c.word_embed_proj_dim)),
        lm_head<"logits">(c, w["embed_tokens"]));
  }

 private:
  template <fixed_string In, fixed_string Out>
  static auto layer(const opt_config& c, const weights& w) {
    const classic_names names{.attention_norm = "self_attn_layer_norm",
                              .qkv = "self_attn",
                              .output = "self_attn.out_proj",
                              .mlp_norm = "final_layer_norm",
                              .up = "fc1",
                              .down = "fc2",
                              .separate_qkv = true};
    return block<in<In>, out<Out>>(choose(
        c.do_layer_norm_before, classic_layer<In, Out>(c, w, names),
        block<in<In>, out<Out>>(
            classic_attention<In, In, "middle">(c, w, names, attention<"qkv", "attended">(c.attention)),
            classic_norm<"middle", "mlp.normed">(c, w[names.attention_norm]),
            classic_mlp<"mlp.normed", "mlp.normed", "summed">(c, w, names),
            classic_norm<"summed", Out>(c, w[names.mlp_norm]))));
  }
};

}  // namespace stagecraft
