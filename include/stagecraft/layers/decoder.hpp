#pragma once

#include <string_view>
#include <type_traits>
#include <utility>

#include "stagecraft/graph/list.hpp"
#include "stagecraft/layers/decoder_config.hpp"
#include "stagecraft/ops/embedding.hpp"
#include "stagecraft/ops/linear.hpp"
#include "stagecraft/ops/norm.hpp"
#include "stagecraft/ops/output_rows.hpp"
#include "stagecraft/ops/sample.hpp"

namespace stagecraft {

/// Makes the fp32 logits `Out` from "normed". `embeddings` is the table that a tied head shares.
template <fixed_string Out>
linear<"normed", Out> lm_head(const decoder_config& c, const weights& embeddings) {
  return {c.tie_word_embeddings ? embeddings : weights()["lm_head"],
          c.vocab_size,
          {.bias = c.head_bias,
           .fp32_output = true,
           .rows = {.unit_length = c.unit_head_rows},
           .split = by_vocabulary}};
}

/// A whole model, from "tokens" to "next_tokens".
///   embed          makes "embedded" from "tokens"
///   make_layer(i)  gives layer `i`, a block with one input and one output
///   ending...      make "logits" from "last"
template <class Embed, class MakeLayer, class... Ending>
auto decoder_with_ending(const decoder_config& c, Embed embed, MakeLayer make_layer, Ending... ending) {
  return block<in<"tokens">, out<"next_tokens">>(
      std::move(embed),
      yield,  // Here and after each layer, the hidden state is the only live key.
      repeat<in<"embedded">, out<"decoded">>(c.num_hidden_layers, std::move(make_layer)),
      output_rows<"decoded", "last">(), std::move(ending)..., sample<"logits", "next_tokens">());
}

/// With the usual ending: `final_norm`, which makes "normed" from "last", and `lm_head`.
template <class Embed, class MakeLayer, class Norm>
auto decoder(const decoder_config& c, Embed embed, MakeLayer make_layer, Norm final_norm,
             const weights& embeddings) {
  return decoder_with_ending(c, std::move(embed), std::move(make_layer), std::move(final_norm),
                             lm_head<"logits">(c, embeddings));
}

/// A family with Llama's names for its model and its embeddings may derive from this.
struct llama_names {
  static constexpr std::string_view base_prefix = "model.";
  static constexpr std::string_view embeddings = "model.embed_tokens.weight";
};

/// A decoder with Llama's embeddings, final norm and weight names, whose layers are `make_layer(c, weights)`
/// or `make_layer(c, weights, index)`.
template <class Config, class MakeLayer>
auto llama_decoder(const Config& c, MakeLayer make_layer) {
  const weights w = weights()["model"];
  const auto layer = [&](int i) {
    if constexpr (std::is_invocable_v<MakeLayer&, const Config&, weights>) {
      return make_layer(c, w["layers"][i]);
    } else {
      return make_layer(c, w["layers"][i], i);
    }
  };
  return decoder(c, embedding<"tokens", "embedded">(w["embed_tokens"], c.vocab_size, c.hidden_size), layer,
                 rms_norm<"last", "normed">(w["norm"], c.rms_norm_eps), w["embed_tokens"]);
}

}  // namespace stagecraft
