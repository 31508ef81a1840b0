#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/layers/classic_layer.hpp"
#include "stagecraft/layers/decoder.hpp"

namespace stagecraft {

/// GPT-2: learned positions, LayerNorm, biases, an ungated MLP, and matrices stored [inputs, outputs].
struct gpt2 {
  static constexpr std::string_view model_type = "gpt2";
  static constexpr std::string_view base_prefix = "transformer.";
  static constexpr std::string_view embeddings = "transformer.wte.weight";

  static classic_config read(const config& file) {
    require_setting(file, "scale_attn_by_inverse_layer_idx", false);
    require_setting(file, "add_cross_attention", false);
    classic_config c = classic_config::read(file);
    c.attention_scale = file.get("scale_attn_weights", true) ? 0 : 1;
    c.transposed = true;
    return c;
  }

  static auto operations(const std::derived_from<classic_config> auto& c) {
    const weights w = weights()["transformer"];
    const classic_names names{.attention_norm = "ln_1",
                              .qkv = "attn.c_attn",
                              .output = "attn.c_proj",
                              .mlp_norm = "ln_2",
                              .up = "mlp.c_fc",
                              .down = "mlp.c_proj"};
    return decoder(
        c, embed<"embedded">(c, w),
        [&](int i) { return classic_layer<"hidden", "output">(c, w["h"][i], names); },
        classic_norm<"last", "normed">(c, w["ln_f"]), w["wte"]);
  }

 private:
  template <fixed_string Out>
  static auto embed(const classic_config& c, const weights& w) {
    return sequence(
        embedding<"tokens", "words">(w["wte"], c.vocab_size, c.hidden_size),
        position_embedding<"tokens", "places">(w["wpe"], c.max_position_embeddings, c.hidden_size),
        add<"words", "places", Out>());
  }
};

}  // namespace stagecraft
