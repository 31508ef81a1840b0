#pragma once

#include <concepts>

#include "stagecraft/layers/decoder.hpp"
#include "stagecraft/layers/gated_mlp.hpp"
#include "stagecraft/layers/self_attention.hpp"
#include "stagecraft/layers/windowed_config.hpp"
#include "stagecraft/ops/head_norm.hpp"
#include "stagecraft/ops/rotary.hpp"

namespace stagecraft {

/// Makes Out from "qkv", with the norms, the rotation and the window that the config gives layer `layer`.
/// Each arm is whole, since nothing fuses across the edge of a choice.
template <fixed_string Out>
auto windowed_attention(const windowed_config& c, const weights& w, int layer, const rotary_settings& rope) {
  const sliding_window window(c.window_of(layer));
  const attention<"rotated", Out, sliding_window> attend(c.attention, window, c.attention_scale);
  const bool rotates = c.rotating_layers.at(layer);
  require(rotates || !c.head_norms, "layer {} has head norms and no rotation, which is not implemented",
          layer);
  return choose(c.head_norms,
                block<in<"qkv">, out<Out>>(head_norm<"qkv", "normed">(w["self_attn"], c.attention,
                                                                      c.rms_norm_eps, c.norm_weight_offset),
                                           rotary<"normed", "rotated">(rope), attend),
                block<in<"qkv">, out<Out>>(
                    choose(rotates, block<in<"qkv">, out<Out>>(rotary<"qkv", "rotated">(rope), attend),
                           block<in<"qkv">, out<Out>>(attention<"qkv", Out, sliding_window>(
                               c.attention, window, c.attention_scale)))));
}

/// A Llama with `windowed_attention`. `make_mlp(weights, index)` makes "output" from "middle".
template <class MakeMlp>
auto windowed_decoder(const windowed_config& whole, MakeMlp make_mlp) {
  return llama_decoder(whole, [&](const auto& c, const weights& w, int layer) {
    return block<in<"hidden">, out<"output">>(
        attention_block<"hidden", "middle">(c, w,
                                            windowed_attention<"attention.attended">(c, w, layer, c.rope)),
        make_mlp(w, layer));
  });
}

/// The base of the families that have a `windowed_config` and gated MLPs.
struct windowed_family : llama_names {
  static auto operations(const std::derived_from<windowed_config> auto& c) {
    return windowed_decoder(
        c, [&](const auto& w, int /*layer*/) { return gated_mlp<"middle", "output">(c, w); });
  }
};

}  // namespace stagecraft
