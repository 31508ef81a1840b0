#pragma once

#include <cmath>
#include <concepts>

#include "stagecraft/layers/when.hpp"
#include "stagecraft/layers/windowed_decoder.hpp"
#include "stagecraft/ops/scale.hpp"

namespace stagecraft {

struct gemma_config : windowed_config {
  float attn_logit_softcapping = 0;  ///< 0 means none, here and below.
  float final_logit_softcapping = 0;
  rotary_settings local_rope;  ///< Of the layers with a window.

  /// What Gemma 2 and 3 share. Of each `pattern` layers, all but the last have a window.
  static gemma_config read(const config& file, int vocab_size, int max_positions, double theta, int pattern) {
    require_setting(file, "use_bidirectional_attention", false);
    gemma_config c(llama_config::read(file, {.num_hidden_layers = 26,
                                             .hidden_size = 2304,
                                             .intermediate_size = 9216,
                                             .vocab_size = vocab_size,
                                             .max_position_embeddings = max_positions,
                                             .num_attention_heads = 8,
                                             .num_key_value_heads = 4,
                                             .head_dim = 256,
                                             .activation_key = "hidden_activation",
                                             .hidden_act = "gelu_pytorch_tanh",
                                             .tie_word_embeddings = true,
                                             .rope = {.theta = theta},
                                             .reads_mlp_bias = false}));
    c.read_windows(file, read_window_size(file, 4096), [&](int layer) { return (layer + 1) % pattern != 0; });
    c.attention_scale = static_cast<float>(1 / std::sqrt(read_positive(file, "query_pre_attn_scalar", 256)));
    c.norm_weight_offset = 1;
    return c;
  }

  void describe(auto& all) const {
    windowed_config::describe(all);
    all["attn_logit_softcapping"] = as_written(attn_logit_softcapping);
    all["final_logit_softcapping"] = as_written(final_logit_softcapping);
    describe_rotary(all["local_rope"], local_rope);
  }

 private:
  explicit gemma_config(const llama_config& base) : windowed_config(base), local_rope(rope) {}
};

template <fixed_string In, fixed_string Out>
rms_norm<In, Out> gemma_norm(const gemma_config& c, const weights& w) {
  return {w, c.rms_norm_eps, {.weight_offset = c.norm_weight_offset}};
}

template <fixed_string Out>
auto gemma_embedding(const gemma_config& c, const weights& table) {
  return sequence(embedding<"tokens", "words">(table, c.vocab_size, c.hidden_size),
                  scale_by<"words", Out>(std::sqrt(static_cast<float>(c.hidden_size))));
}

/// Makes Out from "qkv".
template <fixed_string Out>
auto gemma_attention(const gemma_config& c, const weights& w, int layer) {
  const bool capped = c.attn_logit_softcapping > 0;
  require(!capped || !c.head_norms, "head norms with attn_logit_softcapping are not implemented");
  const rotary_settings& rope = c.sliding_layers.at(layer) ? c.local_rope : c.rope;
  using variant = both<soft_cap, sliding_window>;
  const variant scores{soft_cap(capped ? c.attn_logit_softcapping : 1), sliding_window(c.window_of(layer))};
  return choose(
      capped,
      block<in<"qkv">, out<Out>>(rotary<"qkv", "rotated">(rope),
                                 attention<"rotated", Out, variant>(c.attention, scores, c.attention_scale)),
      block<in<"qkv">, out<Out>>(windowed_attention<Out>(c, w, layer, rope)));
}

/// A Llama layer with a norm after attention and after the MLP too. `w` is the layer's weights.
template <fixed_string In, fixed_string Out>
auto gemma_layer(const std::derived_from<gemma_config> auto& c, const weights& w, int layer) {
  return block<in<In>, out<Out>>(
      gemma_norm<In, "attention.normed">(c, w["input_layernorm"]), qkv_projection<"attention.normed">(c, w),
      gemma_attention<"attention.attended">(c, w, layer),
      linear<"attention.attended", "attention.mixed">(w["self_attn.o_proj"], c.hidden_size,
                                                      {.bias = c.attention_bias, .split = by_inputs}),
      gemma_norm<"attention.mixed", "attention.scaled">(c, w["post_attention_layernorm"]),
      add<In, "attention.scaled", "middle">(),
      gemma_norm<"middle", "mlp.normed">(c, w["pre_feedforward_layernorm"]),
      gate_up_projection<"mlp.normed">(c, w), pair_wise<"mlp.gate_up", "mlp.gated">({c.hidden_act}),
      linear<"mlp.gated", "mlp.down">(w["mlp.down_proj"], c.hidden_size, {.split = by_inputs}),
      gemma_norm<"mlp.down", "mlp.scaled">(c, w["post_feedforward_layernorm"]),
      add<"middle", "mlp.scaled", Out>());
}

/// The base of the families that have a `gemma_config`.
struct gemma_family : llama_names {
  static auto operations(const std::derived_from<gemma_config> auto& c) {
    const weights w = weights()["model"];
    const auto cap = c.final_logit_softcapping;
    return decoder_with_ending(
        c, gemma_embedding<"embedded">(c, w["embed_tokens"]),
        [&](int i) { return gemma_layer<"hidden", "output">(c, w["layers"][i], i); },
        gemma_norm<"last", "normed">(c, w["norm"]), lm_head<"uncapped">(c, w["embed_tokens"]),
        when<"uncapped", "logits">(cap > 0, lone_element_wise<"uncapped", "logits", softly_capped>({cap})));
  }
};

}  // namespace stagecraft
