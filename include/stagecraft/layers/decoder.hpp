#pragma once

#include <utility>

#include "stagecraft/graph/list.hpp"
#include "stagecraft/layers/decoder_config.hpp"
#include "stagecraft/ops/embedding.hpp"
#include "stagecraft/ops/linear.hpp"
#include "stagecraft/ops/norm.hpp"
#include "stagecraft/ops/output_rows.hpp"
#include "stagecraft/ops/sample.hpp"

namespace stagecraft {

/// A whole model, from "tokens" to "next_tokens".
///   embed          makes "embedded" from "tokens"
///   make_layer(i)  gives layer `i`, a block with one input and one output
///   final_norm     makes "normed" from "last"
///   embeddings     is the table that a tied head shares
template <class Embed, class MakeLayer, class Norm>
auto decoder(const decoder_config& c, Embed embed, MakeLayer make_layer, Norm final_norm,
             const weights& embeddings) {
  return block<in<"tokens">, out<"next_tokens">>(
      std::move(embed),
      yield,  // Here and after each layer, the hidden state is the only live key.
      repeat<in<"embedded">, out<"decoded">>(c.num_hidden_layers, std::move(make_layer)),
      output_rows<"decoded", "last">(), std::move(final_norm),
      linear<"normed", "logits">(c.tie_word_embeddings ? embeddings : weights()["lm_head"], c.vocab_size,
                                 {.fp32_output = true}),
      sample<"logits", "next_tokens">());
}

/// A decoder with Llama's embeddings, final norm and weight names, whose layers are `make_layer(c, weights)`.
template <class Config, class MakeLayer>
auto llama_decoder(const Config& c, MakeLayer make_layer) {
  const weights w = weights()["model"];
  return decoder(
      c, embedding<"tokens", "embedded">(w["embed_tokens"], c.vocab_size, c.hidden_size),
      [&](int i) { return make_layer(c, w["layers"][i]); },
      rms_norm<"last", "normed">(w["norm"], c.rms_norm_eps), w["embed_tokens"]);
}

}  // namespace stagecraft
