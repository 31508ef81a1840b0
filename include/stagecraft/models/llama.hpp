#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/layers/decoder.hpp"
#include "stagecraft/layers/gated_mlp.hpp"
#include "stagecraft/layers/self_attention.hpp"
#include "stagecraft/ops/rotary.hpp"

namespace stagecraft {

/// Llama 2 and 3, and checkpoints of the same form such as SmolLM2.
struct llama : llama_names {
  static constexpr std::string_view model_type = "llama";

  static llama_config read(const config& file) {
    require_unset(file, "sliding_window");
    return llama_config::read(file);
  }

  static auto operations(const std::derived_from<llama_config> auto& whole) {
    return llama_decoder(whole, [](const auto& c, const weights& w) {
      return block<in<"hidden">, out<"output">>(
          self_attention<"hidden", "middle">(c, w, rotary<"qkv", "rotated">(c.rope)),
          gated_mlp<"middle", "output">(c, w));
    });
  }
};

}  // namespace stagecraft
