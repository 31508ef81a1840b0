#pragma once

#include "stagecraft/api/build.hpp"
#include "stagecraft/models/llama.hpp"

namespace guide {

using namespace stagecraft;

struct hard_swish {
  STAGECRAFT_HOST_DEVICE float operator()(float x) const {
    const float gate = (x / 6) + 0.5F;
    return gate < 0 ? 0 : x * (gate < 1 ? gate : 1);
  }
};

struct hard_swish_llama : llama {
  static auto operations(const llama_config& whole) {
    return llama_decoder(whole, [](const llama_config& c, const weights& w) {
      return block<in<"x">, out<"output">>(self_attention<"x", "y">(c, w, rotary<"qkv", "rotated">(c.rope)),
                                           gated_mlp<"y", "output">(c, w, hard_swish{}));
    });
  }
};

}  // namespace guide
