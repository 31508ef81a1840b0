#pragma once

#include <string_view>

#include "stagecraft/api/build.hpp"
#include "stagecraft/layers/decoder.hpp"
#include "stagecraft/ops/attention.hpp"
#include "stagecraft/ops/element_wise.hpp"
#include "stagecraft/ops/rotary.hpp"

namespace guide {

using namespace stagecraft;

struct granite_config : llama_config {
  times embedding, attention_scale, residual, logits;
};

inline auto granite_layer(const granite_config& c, const weights& w) {
  const head_shape heads = c.attention;
  return block<in<"hidden">, out<"output">>(
      rms_norm<"hidden", "normed">(w["input_layernorm"], c.rms_norm_eps),
      linear<"normed", "qkv">(
          w["self_attn"],
          {{"q_proj", heads.query_width()}, {"k_proj", heads.kv_width()}, {"v_proj", heads.kv_width()}},
          {.bias = c.attention_bias}),
      rotary<"qkv", "rotated">(c.rope), attention<"rotated", "attended">(heads, {}, c.attention_scale.factor),
      linear<"attended", "mixed">(w["self_attn.o_proj"], c.hidden_size, {.bias = c.attention_bias}),
      element_wise<"mixed", "mixed_less", times>(c.residual), add<"hidden", "mixed_less", "middle">(),
      rms_norm<"middle", "scaled">(w["post_attention_layernorm"], c.rms_norm_eps),
      linear<"scaled", "gate_up">(w["mlp"],
                                  {{"gate_proj", c.intermediate_size}, {"up_proj", c.intermediate_size}},
                                  {.bias = c.mlp_bias}),
      pair_wise<"gate_up", "gated">({c.hidden_act}),
      linear<"gated", "down">(w["mlp.down_proj"], c.hidden_size, {.bias = c.mlp_bias}),
      element_wise<"down", "down_less", times>(c.residual), add<"middle", "down_less", "output">());
}

/// IBM's Granite: Llama with four multipliers.
struct granite {
  static constexpr std::string_view model_type = "granite";
  static constexpr std::string_view base_prefix = "model.";
  static constexpr std::string_view embeddings = "model.embed_tokens.weight";

  static granite_config read(const config& file) {
    const auto number = [&](std::string_view key) { return static_cast<float>(read_positive(file, key, 1)); };
    return {llama_config::read(file),
            {number("embedding_multiplier")},
            {number("attention_multiplier")},
            {number("residual_multiplier")},
            {1 / number("logits_scaling")}};
  }

  static auto operations(const granite_config& c) {
    const weights w = weights()["model"];
    return block<in<"tokens">, out<"next_tokens">>(
        embedding<"tokens", "words">(w["embed_tokens"], c.vocab_size, c.hidden_size),
        element_wise<"words", "embedded", times>(c.embedding), yield,
        repeat<in<"embedded">, out<"decoded">>(c.num_hidden_layers,
                                               [&](int i) { return granite_layer(c, w["layers"][i]); }),
        output_rows<"decoded", "last">(), rms_norm<"last", "normed">(w["norm"], c.rms_norm_eps),
        linear<"normed", "scores">(c.tie_word_embeddings ? w["embed_tokens"] : weights()["lm_head"],
                                   c.vocab_size, {.fp32_output = true}),
        element_wise<"scores", "logits", times>(c.logits), sample<"logits", "next_tokens">());
  }
};

}  // namespace guide
