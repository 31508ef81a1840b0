#pragma once

#include <cmath>

#include "stagecraft/api/build.hpp"
#include "stagecraft/kernels/native/runtime.hpp"
#include "stagecraft/models/llama.hpp"

/// Families as a user would write them.
namespace stagecraft::test {

/// A layer whose attention has a window, and sinks in the plan's memory.
struct with_variant : llama {
  static auto operations(const llama_config& whole) {
    return llama_decoder(whole, [](const llama_config& c, const weights& w) {
      const auto variant = [](auto& plan) { return both{sliding_window(50), sinks{plan.constant({3, -2})}}; };
      return block<in<"hidden">, out<"output">>(
          rms_norm<"hidden", "normed">(w["norm"], c.rms_norm_eps),
          linear<"normed", "qkv">(w["qkv"], c.attention.qkv_width()),
          attention<"qkv", "output", decltype(variant)>(c.attention, variant, 2));
    });
  }
};

struct soft_sign {
  STAGECRAFT_HOST_DEVICE float operator()(float x) const { return x / (1 + fabsf(x)); }
};

/// Llama's weights, with a user's functor after the gate.
struct own_family : llama {
  static auto operations(const llama_config& whole) {
    return llama_decoder(whole, [](const llama_config& c, const weights& w) {
      return block<in<"hidden">, out<"output">>(
          linear<"hidden", "gate_up">(w["mlp"],
                                      {{"gate_proj", c.intermediate_size}, {"up_proj", c.intermediate_size}}),
          pair_wise<"gate_up", "gated">({c.hidden_act}), element_wise<"gated", "bent", soft_sign>(),
          linear<"bent", "down">(w["mlp.down_proj"], c.hidden_size), add<"down", "hidden", "output">());
    });
  }
};

}  // namespace stagecraft::test
