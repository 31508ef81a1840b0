#pragma once

#include <utility>
#include <vector>

#include "stagecraft/graph/list.hpp"
#include "stagecraft/layers/decoder_config.hpp"
#include "stagecraft/ops/attention.hpp"
#include "stagecraft/ops/element_wise.hpp"
#include "stagecraft/ops/linear.hpp"
#include "stagecraft/ops/norm.hpp"

namespace stagecraft {

inline std::vector<projection> separate_qkv(const head_shape& heads) {
  return {{"q_proj", heads.query_width()}, {"k_proj", heads.kv_width()}, {"v_proj", heads.kv_width()}};
}

/// Makes the key "qkv". Here and below, `w` is the layer's weights.
template <fixed_string In>
linear<In, "qkv"> qkv_projection(const llama_config& c, const weights& w) {
  const linear_options options{.bias = c.attention_bias || c.qkv_bias, .split = by_heads(c.attention)};
  if (!c.packed_qkv.empty()) return {w["self_attn"][c.packed_qkv], c.attention.qkv_width(), options};
  return {w["self_attn"], separate_qkv(c.attention), options};
}

/// Out = In + o_proj(y), where `attend...` make y, the key "attention.attended", from the key "qkv", which is
/// In normalised and projected.
template <fixed_string In, fixed_string Out, class... Attend>
auto attention_block(const llama_config& c, const weights& w, Attend... attend) {
  return block<in<In>, out<Out>>(
      rms_norm<In, "attention.normed">(w["input_layernorm"], c.rms_norm_eps),
      qkv_projection<"attention.normed">(c, w), std::move(attend)...,
      linear<"attention.attended", "attention.mixed">(w["self_attn.o_proj"], c.hidden_size,
                                                      {.bias = c.attention_bias, .split = by_inputs}),
      add<In, "attention.mixed", Out>());
}

/// With plain causal attention. `head_wise` is an operation or a block that makes the key "rotated" from the
/// key "qkv".
template <fixed_string In, fixed_string Out, class HeadWise>
auto self_attention(const llama_config& c, const weights& w, HeadWise head_wise) {
  return attention_block<In, Out>(c, w, std::move(head_wise),
                                  attention<"rotated", "attention.attended">(c.attention));
}

}  // namespace stagecraft
