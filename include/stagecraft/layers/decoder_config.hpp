#pragma once

#include <string_view>

#include "stagecraft/layers/rotary_config.hpp"
#include "stagecraft/layers/settings.hpp"

namespace stagecraft {

/// For `inspect`. A `scale` of 0 means head_size ^ -0.5.
inline double score_scale(const head_shape& heads, float scale) {
  return as_written(attention_call<>{.shape = heads, .scale = scale}.score_scale());
}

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
  bool head_bias = false;
  bool unit_head_rows = false;  ///< Each row of the head is divided by its length.
  bool extrapolates = false;    ///< Whether `max_context` may pass `max_position_embeddings`, as with ALiBi.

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
    all["head_bias"] = head_bias;
    all["unit_head_rows"] = unit_head_rows;
  }
};

/// A family's values for the keys that its config leaves out; 0 means that one follows from the others.
struct llama_defaults {
  int num_hidden_layers = 32;
  int hidden_size = 4096;
  int intermediate_size = 11008;
  int vocab_size = 32000;
  int max_position_embeddings = 2048;
  int num_attention_heads = 32;
  int num_key_value_heads = 0;
  int head_dim = 0;
  std::string_view activation_key = "hidden_act";
  const char* hidden_act = "silu";
  bool tie_word_embeddings = false;
  double rms_norm_eps = 1e-6;
  rotary_defaults rope = {};
  bool partial_rotation = false;  ///< Whether the family has it.
  // Whether it reads these keys; if not, it has no such biases.
  bool reads_attention_bias = true;
  bool reads_mlp_bias = true;
};

/// The config of Llama and of the families that spell theirs the same way.
struct llama_config : decoder_config {
  float rms_norm_eps = 0;
  rotary_settings rope = {};
  bool attention_bias = false;
  bool mlp_bias = false;
  bool qkv_bias = false;  ///< Even without `attention_bias`, which covers `o_proj` too.
  // The names of tensors that hold several projections; empty if each has its own.
  std::string_view packed_qkv = {};
  std::string_view packed_gate_up = {};

  static llama_config read(const config& file, const llama_defaults& defaults = {}) {
    llama_config c;
    c.num_hidden_layers = read_size(file, "num_hidden_layers", defaults.num_hidden_layers, max_layers);
    c.hidden_size = read_size(file, "hidden_size", defaults.hidden_size, max_width);
    c.intermediate_size = read_size(file, "intermediate_size", defaults.intermediate_size, max_width);
    c.vocab_size = read_size(file, "vocab_size", defaults.vocab_size, max_vocabulary);
    c.max_position_embeddings = file.size("max_position_embeddings", defaults.max_position_embeddings);
    const int heads = read_size(file, "num_attention_heads", defaults.num_attention_heads, max_heads);
    const bool grouped = defaults.num_key_value_heads > 0 && !file.is_null("num_key_value_heads");
    c.attention = {
        heads,
        read_size(file, "num_key_value_heads", grouped ? defaults.num_key_value_heads : heads, max_heads),
        read_size(file, "head_dim", defaults.head_dim > 0 ? defaults.head_dim : c.hidden_size / heads,
                  max_head_size)};
    if (heads % c.attention.kv_heads != 0)
      file.reject("num_key_value_heads", fmt::format("a divisor of {}", heads));
    if (c.attention.head_size == 0) file.reject("hidden_size", "at least num_attention_heads");
    c.hidden_act = read_activation(file, defaults.activation_key, defaults.hidden_act);
    c.tie_word_embeddings = file.get("tie_word_embeddings", defaults.tie_word_embeddings);
    c.rms_norm_eps = static_cast<float>(read_positive(file, "rms_norm_eps", defaults.rms_norm_eps));
    const rotary_config rope(file, c.attention, c.max_position_embeddings, defaults.rope);
    if (!defaults.partial_rotation && rope.settings.width != c.attention.head_size)
      file.reject("partial_rotary_factor", "1 in this family");
    c.rope = rope.settings;
    c.max_position_embeddings = rope.context;
    c.attention_bias = defaults.reads_attention_bias && file.get("attention_bias", false);
    c.mlp_bias = defaults.reads_mlp_bias && file.get("mlp_bias", false);
    return c;
  }

  void describe(auto& all) const {
    decoder_config::describe(all);
    all["rms_norm_eps"] = as_written(rms_norm_eps);
    all["attention_bias"] = attention_bias;
    all["mlp_bias"] = mlp_bias;
    all["qkv_bias"] = attention_bias || qkv_bias;
    describe_rotary(all, rope);
  }
};

}  // namespace stagecraft
