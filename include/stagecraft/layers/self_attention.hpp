#pragma once

#include <utility>

#include "stagecraft/graph/list.hpp"
#include "stagecraft/layers/decoder_config.hpp"
#include "stagecraft/ops/attention.hpp"
#include "stagecraft/ops/element_wise.hpp"
#include "stagecraft/ops/linear.hpp"
#include "stagecraft/ops/norm.hpp"

namespace stagecraft {

/// Out = In + o_proj(attention(x)), where x is In normalised and projected. `head_wise` is an operation or a
/// block that makes the key "rotated" from the key "qkv". `w` is the layer's weights.
template <fixed_string In, fixed_string Out, class HeadWise>
auto self_attention(const llama_config& c, const weights& w, HeadWise head_wise) {
  const linear_options options{.bias = c.attention_bias};
  const int kv_width = c.attention.kv_width();
  return block<in<In>, out<Out>>(
      rms_norm<In, "attention.normed">(w["input_layernorm"], c.rms_norm_eps),
      linear<"attention.normed", "qkv">(
          w["self_attn"], {{"q_proj", c.attention.query_width()}, {"k_proj", kv_width}, {"v_proj", kv_width}},
          options),
      std::move(head_wise), attention<"rotated", "attention.attended">(c.attention),
      linear<"attention.attended", "attention.mixed">(w["self_attn.o_proj"], c.hidden_size, options),
      add<In, "attention.mixed", Out>());
}

}  // namespace stagecraft
