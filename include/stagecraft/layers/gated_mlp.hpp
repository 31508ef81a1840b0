#pragma once

#include "stagecraft/graph/list.hpp"
#include "stagecraft/layers/decoder_config.hpp"
#include "stagecraft/ops/element_wise.hpp"
#include "stagecraft/ops/linear.hpp"
#include "stagecraft/ops/norm.hpp"

namespace stagecraft {

/// Makes the key "mlp.gate_up". Here and below, `w` is the layer's weights.
template <fixed_string In>
linear<In, "mlp.gate_up"> gate_up_projection(const llama_config& c, const weights& w) {
  const linear_options options{.bias = c.mlp_bias, .split = by_halves};
  if (!c.packed_gate_up.empty()) return {w["mlp"][c.packed_gate_up], 2 * c.intermediate_size, options};
  return {w["mlp"], {{"gate_proj", c.intermediate_size}, {"up_proj", c.intermediate_size}}, options};
}

/// Out = In + down(activation(gate(x)) * up(x)), where x is In normalised.
template <fixed_string In, fixed_string Out, class Activation>
auto gated_mlp(const llama_config& c, const weights& w, Activation function) {
  return block<in<In>, out<Out>>(rms_norm<In, "mlp.normed">(w["post_attention_layernorm"], c.rms_norm_eps),
                                 gate_up_projection<"mlp.normed">(c, w),
                                 pair_wise<"mlp.gate_up", "mlp.gated", gated<Activation>>({function}),
                                 linear<"mlp.gated", "mlp.down">(w["mlp.down_proj"], c.hidden_size,
                                                                 {.bias = c.mlp_bias, .split = by_inputs}),
                                 add<In, "mlp.down", Out>());
}

/// With the config's activation.
template <fixed_string In, fixed_string Out>
auto gated_mlp(const llama_config& c, const weights& w) {
  return gated_mlp<In, Out>(c, w, c.hidden_act);
}

}  // namespace stagecraft
