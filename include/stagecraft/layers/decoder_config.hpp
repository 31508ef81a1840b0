#pragma once

#include <string>

#include "stagecraft/layers/rotary_config.hpp"
#include "stagecraft/layers/settings.hpp"

namespace stagecraft {

/// What every decoder has. A family's config derives from it.
struct decoder_config {
  int num_hidden_layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int vocab_size = 0;
  int max_position_embeddings = 0;
  head_shape attention = {};
  activation hidden_act = {};
  bool tie_word_embeddings = false;

  /// Writes the config as understood into a JSON object, for `inspect`.
  void describe(auto& all) const {
    all["num_hidden_layers"] = num_hidden_layers;
    all["hidden_size"] = hidden_size;
    all["intermediate_size"] = intermediate_size;
    all["vocab_size"] = vocab_size;
    all["max_position_embeddings"] = max_position_embeddings;
    all["num_attention_heads"] = attention.heads;
    all["num_key_value_heads"] = attention.kv_heads;
    all["head_dim"] = attention.head_size;
    all["hidden_act"] = name_of(hidden_act);
    all["tie_word_embeddings"] = tie_word_embeddings;
  }
};

/// A family's values for the keys that its config leaves out; 0 means that one follows from the others.
struct llama_defaults {
  int intermediate_size = 11008;
  int vocab_size = 32000;
  int max_position_embeddings = 2048;
  int num_key_value_heads = 0;
  int head_dim = 0;
};

/// The config of Llama and of the families that spell theirs the same way.
struct llama_config : decoder_config {
  float rms_norm_eps = 0;
  rotary_settings rope = {};
  std::string rope_type = {};
  bool attention_bias = false;
  bool mlp_bias = false;

  static llama_config read(const config& file, const llama_defaults& defaults = {}) {
    llama_config c;
    c.num_hidden_layers = read_size(file, "num_hidden_layers", 32, max_layers);
    c.hidden_size = read_size(file, "hidden_size", 4096, max_width);
    c.intermediate_size = read_size(file, "intermediate_size", defaults.intermediate_size, max_width);
    c.vocab_size = read_size(file, "vocab_size", defaults.vocab_size, max_vocabulary);
    c.max_position_embeddings = file.size("max_position_embeddings", defaults.max_position_embeddings);
    const int heads = read_size(file, "num_attention_heads", 32, max_heads);
    c.attention = {
        heads,
        read_size(file, "num_key_value_heads",
                  defaults.num_key_value_heads > 0 ? defaults.num_key_value_heads : heads, max_heads),
        read_size(file, "head_dim", defaults.head_dim > 0 ? defaults.head_dim : c.hidden_size / heads,
                  max_head_size)};
    if (heads % c.attention.kv_heads != 0)
      file.reject("num_key_value_heads", fmt::format("a divisor of {}", heads));
    if (c.attention.head_size == 0) file.reject("hidden_size", "at least num_attention_heads");
    c.hidden_act = read_activation(file, "hidden_act", "silu");
    c.tie_word_embeddings = file.get("tie_word_embeddings", false);
    c.rms_norm_eps = static_cast<float>(read_positive(file, "rms_norm_eps", 1e-6));
    const rotary_config rope(file, c.attention, c.max_position_embeddings);
    if (rope.settings.width != c.attention.head_size)
      file.reject("partial_rotary_factor", "1 in this family");
    c.rope = rope.settings;
    c.rope_type = rope.type;
    c.max_position_embeddings = rope.context;
    c.attention_bias = file.get("attention_bias", false);
    c.mlp_bias = file.get("mlp_bias", false);
    return c;
  }

  void describe(auto& all) const {
    decoder_config::describe(all);
    all["rms_norm_eps"] = as_written(rms_norm_eps);
    all["attention_bias"] = attention_bias;
    all["mlp_bias"] = mlp_bias;
    all["rope_theta"] = rope.theta;
    all["rope_type"] = rope_type;
  }
};

}  // namespace stagecraft
