#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/layers/decoder.hpp"
#include "stagecraft/ops/attention.hpp"
#include "stagecraft/ops/element_wise.hpp"

namespace stagecraft {

struct gpt2_config : decoder_config {
  float layer_norm_epsilon = 0;

  void describe(auto& all) const {
    decoder_config::describe(all);
    all["layer_norm_epsilon"] = as_written(layer_norm_epsilon);
  }
};

/// GPT-2: learned positions, LayerNorm, biases, an ungated MLP, and matrices stored [inputs, outputs].
struct gpt2 {
  static constexpr std::string_view model_type = "gpt2";
  static constexpr std::string_view base_prefix = "transformer.";
  static constexpr std::string_view embeddings = "transformer.wte.weight";

  static gpt2_config read(const config& file) {
    require_setting(file, "scale_attn_weights", true);
    require_setting(file, "scale_attn_by_inverse_layer_idx", false);
    require_setting(file, "add_cross_attention", false);
    // transformers takes the usual name of a size in place of GPT-2's own.
    const auto size = [&](std::string_view own, std::string_view usual, int fallback, int limit) {
      return read_size(file, file.has(usual) ? usual : own, fallback, limit);
    };
    gpt2_config c;
    c.num_hidden_layers = size("n_layer", "num_hidden_layers", 12, max_layers);
    c.hidden_size = size("n_embd", "hidden_size", 768, max_width / 4);
    c.intermediate_size = read_size(file, "n_inner", 4 * c.hidden_size, max_width);
    c.vocab_size = read_size(file, "vocab_size", 50257, max_vocabulary);
    c.max_position_embeddings = size("n_positions", "max_position_embeddings", 1024, max_vocabulary);
    const int heads = size("n_head", "num_attention_heads", 12, max_heads);
    if (c.hidden_size % heads != 0) file.reject("n_head", fmt::format("a divisor of {}", c.hidden_size));
    c.attention = {heads, heads, c.hidden_size / heads};
    c.hidden_act = read_activation(file, "activation_function", "gelu_new");
    c.tie_word_embeddings = file.get("tie_word_embeddings", true);
    c.layer_norm_epsilon = static_cast<float>(read_positive(file, "layer_norm_epsilon", 1e-5));
    return c;
  }

  static auto operations(const std::derived_from<gpt2_config> auto& c) {
    const weights model = weights()["transformer"];
    const auto layer = [&](int i) {
      const weights w = model["h"][i];
      const linear_options conv1d{.bias = true, .transposed = true};
      return block<in<"hidden">, out<"output">>(
          layer_norm<"hidden", "normed">(w["ln_1"], c.layer_norm_epsilon),
          linear<"normed", "qkv">(w["attn.c_attn"], c.attention.qkv_width(), conv1d),
          attention<"qkv", "attended">(c.attention),
          linear<"attended", "mixed">(w["attn.c_proj"], c.hidden_size, conv1d),
          add<"hidden", "mixed", "middle">(),
          layer_norm<"middle", "mlp.normed">(w["ln_2"], c.layer_norm_epsilon),
          linear<"mlp.normed", "mlp.up">(w["mlp.c_fc"], c.intermediate_size, conv1d),
          element_wise<"mlp.up", "mlp.activated">(c.hidden_act),
          linear<"mlp.activated", "mlp.down">(w["mlp.c_proj"], c.hidden_size, conv1d),
          add<"middle", "mlp.down", "output">());
    };
    return decoder(c,
                   sequence(embedding<"tokens", "words">(model["wte"], c.vocab_size, c.hidden_size),
                            position_embedding<"tokens", "places">(model["wpe"], c.max_position_embeddings,
                                                                   c.hidden_size),
                            add<"words", "places", "embedded">()),
                   layer, layer_norm<"last", "normed">(model["ln_f"], c.layer_norm_epsilon), model["wte"]);
  }
};

}  // namespace stagecraft
