#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/layers/classic_layer.hpp"
#include "stagecraft/layers/decoder.hpp"
#include "stagecraft/layers/rotary_or_alibi.hpp"
#include "stagecraft/layers/when.hpp"

namespace stagecraft {

/// The config of a classic family that has no table of positions, but a rotation or ALiBi.
struct relative_config : classic_config {
  rotary_settings rope;
  alibi_settings alibi;
  bool parallel_residual = false;  ///< The MLP reads the layer's input, not attention's result.
  bool shared_norm = false;        ///< It does so through attention's norm.
  bool embedding_norm = false;
  float clip_qkv = 0;  ///< 0 means none.

  explicit relative_config(const classic_config& base) : classic_config(base), rope{attention} {}

  void read_rotary(const config& file, const rotary_defaults& defaults = {}) {
    const rotary_config found(file, attention, max_position_embeddings, defaults);
    rope = found.settings;
    max_position_embeddings = found.context;
  }

  void describe(auto& all) const {
    classic_config::describe(all);
    alibi.describe(all);
    if (!alibi.enabled()) describe_rotary(all, rope);
    all["parallel_residual"] = parallel_residual;
    all["shared_norm"] = shared_norm;
    all["embedding_norm"] = embedding_norm;
    all["clip_qkv"] = as_written(clip_qkv);
  }
};

struct relative_names {
  std::string_view model = "transformer";  ///< The parent of the next four.
  std::string_view embeddings;
  std::string_view embedding_norm = {};
  std::string_view layers = "h";
  std::string_view final_norm = "ln_f";
  classic_names layer;
};

/// A shared norm is applied twice, since inside each linear it costs less than a kernel of its own.
template <fixed_string In, fixed_string Out>
auto relative_layer(const std::derived_from<relative_config> auto& c, const weights& w,
                    const classic_names& names) {
  const weights mlp_norm = w[c.shared_norm ? names.attention_norm : names.mlp_norm];
  const auto mlp = classic_mlp<"mlp.normed", "middle", Out>(c, w, names);
  rotary_settings rope = c.rope;
  rope.shape = c.attention;
  return block<in<In>, out<Out>>(
      classic_norm<In, "normed">(c, w[names.attention_norm]),
      classic_attention<"normed", In, "middle">(
          c, w, names,
          sequence(when<"qkv", "clipped">(c.clip_qkv > 0,
                                          lone_element_wise<"qkv", "clipped", clipped>({c.clip_qkv})),
                   rotary_or_alibi<"clipped", "attended">(rope, c.alibi, c.attention_scale))),
      choose(c.parallel_residual,
             block<in<In, "middle">, out<Out>>(classic_norm<In, "mlp.normed">(c, mlp_norm), mlp),
             block<in<In, "middle">, out<Out>>(classic_norm<"middle", "mlp.normed">(c, mlp_norm), mlp)));
}

template <class Config>
auto relative_decoder(const Config& c, const relative_names& names) {
  const weights w = weights()[names.model];
  return decoder(
      c,
      sequence(embedding<"tokens", "words">(w[names.embeddings], c.vocab_size, c.hidden_size),
               when<"words", "embedded">(c.embedding_norm,
                                         classic_norm<"words", "embedded">(c, w[names.embedding_norm]))),
      [&](int i) { return relative_layer<"hidden", "output">(c, w[names.layers][i], names.layer); },
      classic_norm<"last", "normed">(c, w[names.final_norm]), w[names.embeddings]);
}

}  // namespace stagecraft
