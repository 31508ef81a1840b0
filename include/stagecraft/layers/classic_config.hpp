#pragma once

#include <string_view>

#include "stagecraft/layers/decoder_config.hpp"

namespace stagecraft {

/// A size's key in a family's config, and its value if that is absent.
struct size_key {
  std::string_view name;
  int fallback = 0;
};

/// GPT-2's, unless a family says otherwise. An empty key means that the family has no such choice.
struct classic_keys {
  size_key layers = {"n_layer", 12};
  size_key hidden = {"n_embd", 768};
  size_key heads = {"n_head", 12};
  size_key intermediate = {"n_inner"};  ///< A fallback of 0 means four times the hidden size.
  size_key positions = {"n_positions", 1024};
  int vocab_size = 50257;
  std::string_view activation_key = "activation_function";
  const char* hidden_act = "gelu_new";
  std::string_view epsilon_key = "layer_norm_epsilon";
  bool tie_word_embeddings = true;
};

/// The config of a family with LayerNorm and an ungated MLP.
struct classic_config : decoder_config {
  float layer_norm_epsilon = 0;
  float attention_scale = 0;  ///< 0 means head_dim ^ -0.5.
  bool attention_bias = true;
  bool mlp_bias = true;
  bool norm_bias = true;
  bool transposed = false;   ///< Matrices are stored [inputs, outputs].
  bool grouped_qkv = false;  ///< Each KV head's queries, key and value are stored together.

  static classic_config read(const config& file, const classic_keys& keys = {}) {
    // transformers takes the usual name of a size in place of a family's own.
    const auto name = [&](const size_key& own, std::string_view usual) {
      return file.has(usual) ? usual : own.name;
    };
    const auto size = [&](const size_key& own, std::string_view usual, int limit) {
      return read_size(file, name(own, usual), own.fallback, limit);
    };
    classic_config c;
    c.num_hidden_layers = size(keys.layers, "num_hidden_layers", max_layers);
    c.hidden_size = size(keys.hidden, "hidden_size", max_width / 4);
    const auto [wide_key, wide] = keys.intermediate;
    c.intermediate_size = read_size(file, wide_key, wide > 0 ? wide : 4 * c.hidden_size, max_width);
    c.vocab_size = read_size(file, "vocab_size", keys.vocab_size, max_vocabulary);
    c.max_position_embeddings = size(keys.positions, "max_position_embeddings", max_vocabulary);
    const int heads = size(keys.heads, "num_attention_heads", max_heads);
    if (c.hidden_size % heads != 0)
      file.reject(name(keys.heads, "num_attention_heads"), fmt::format("a divisor of {}", c.hidden_size));
    c.attention = {heads, heads, c.hidden_size / heads};
    c.hidden_act = read_activation(file, keys.activation_key, keys.hidden_act);
    c.tie_word_embeddings = file.get("tie_word_embeddings", keys.tie_word_embeddings);
    c.layer_norm_epsilon = static_cast<float>(read_positive(file, keys.epsilon_key, 1e-5));
    return c;
  }

  void read_kv_heads(const config& file, std::string_view key) {
    attention.kv_heads = file.size(key, attention.heads);
    if (attention.heads % attention.kv_heads != 0)
      file.reject(key, fmt::format("a divisor of {}", attention.heads));
  }

  void describe(auto& all) const {
    decoder_config::describe(all);
    all["layer_norm_epsilon"] = as_written(layer_norm_epsilon);
    all["attention_scale"] = score_scale(attention, attention_scale);
    all["attention_bias"] = attention_bias;
    all["mlp_bias"] = mlp_bias;
    all["norm_bias"] = norm_bias;
    all["transposed"] = transposed;
    all["grouped_qkv"] = grouped_qkv;
  }
};

}  // namespace stagecraft
