#pragma once

#include <string_view>
#include <utility>

#include "stagecraft/layers/classic_config.hpp"
#include "stagecraft/layers/self_attention.hpp"

namespace stagecraft {

/// The children of a classic layer's weights.
struct classic_names {
  std::string_view attention_norm;
  std::string_view qkv;
  std::string_view output;
  std::string_view mlp_norm;
  std::string_view up;
  std::string_view down;
  bool separate_qkv = false;  ///< `qkv` has the children `q_proj`, `k_proj` and `v_proj`.
};

template <fixed_string In, fixed_string Out>
layer_norm<In, Out> classic_norm(const classic_config& c, const weights& w) {
  return {w, c.layer_norm_epsilon, {.bias = c.norm_bias}};
}

/// Out = Residual + the projected attention of In. `attend` makes the key "attended" from the key "qkv". Here
/// and below, `w` is the layer's weights.
template <fixed_string In, fixed_string Residual, fixed_string Out, class Attend>
auto classic_attention(const classic_config& c, const weights& w, const classic_names& names, Attend attend) {
  const linear_options options{
      .bias = c.attention_bias, .transposed = c.transposed, .split = by_heads(c.attention)};
  linear_options packed = options;
  if (c.grouped_qkv) packed.rows = {.kv_heads = c.attention.kv_heads, .head_size = c.attention.head_size};
  return sequence(names.separate_qkv ? linear<In, "qkv">(w[names.qkv], separate_qkv(c.attention), options)
                                     : linear<In, "qkv">(w[names.qkv], c.attention.qkv_width(), packed),
                  std::move(attend),
                  linear<"attended", "mixed">(w[names.output], c.hidden_size, options.with(by_inputs)),
                  add<Residual, "mixed", Out>());
}

/// Out = Residual + down(activation(up(In))).
template <fixed_string In, fixed_string Residual, fixed_string Out>
auto classic_mlp(const classic_config& c, const weights& w, const classic_names& names) {
  const linear_options options{.bias = c.mlp_bias, .transposed = c.transposed};
  return sequence(linear<In, "mlp.up">(w[names.up], c.intermediate_size, options.with(by_outputs)),
                  element_wise<"mlp.up", "mlp.activated">(c.hidden_act),
                  linear<"mlp.activated", "mlp.down">(w[names.down], c.hidden_size, options.with(by_inputs)),
                  add<Residual, "mlp.down", Out>());
}

/// GPT-2's layer: causal attention and then the MLP, each after a norm.
template <fixed_string In, fixed_string Out>
auto classic_layer(const classic_config& c, const weights& w, const classic_names& names) {
  return block<in<In>, out<Out>>(
      classic_norm<In, "normed">(c, w[names.attention_norm]),
      classic_attention<"normed", In, "middle">(
          c, w, names, attention<"qkv", "attended">(c.attention, {}, c.attention_scale)),
      classic_norm<"middle", "mlp.normed">(c, w[names.mlp_norm]),
      classic_mlp<"mlp.normed", "middle", Out>(c, w, names));
}

}  // namespace stagecraft
