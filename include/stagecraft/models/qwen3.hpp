#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/layers/decoder.hpp"
#include "stagecraft/layers/gated_mlp.hpp"
#include "stagecraft/layers/self_attention.hpp"
#include "stagecraft/ops/head_norm.hpp"
#include "stagecraft/ops/rotary.hpp"

namespace stagecraft {

/// Qwen3: Llama with a norm on each query and key head.
struct qwen3 {
  static constexpr std::string_view model_type = "qwen3";
  static constexpr std::string_view base_prefix = "model.";
  static constexpr std::string_view embeddings = "model.embed_tokens.weight";

  static llama_config read(const config& file) {
    require_setting(file, "use_sliding_window", false);
    for (const std::string& type : file.get("layer_types", std::vector<std::string>{})) {
      if (type != "full_attention") file.reject("layer_types", "only full_attention");
    }
    llama_config c = llama_config::read(file, {.intermediate_size = 22016,
                                               .vocab_size = 151936,
                                               .max_position_embeddings = 32768,
                                               .num_key_value_heads = 32,
                                               .head_dim = 128});
    c.mlp_bias = false;
    return c;
  }

  static auto operations(const std::derived_from<llama_config> auto& whole) {
    return llama_decoder(whole, [](const auto& c, const weights& w) {
      return block<in<"hidden">, out<"output">>(
          self_attention<"hidden", "middle">(
              c, w,
              sequence(head_norm<"qkv", "normed">(w["self_attn"], c.attention, c.rms_norm_eps),
                       rotary<"normed", "rotated">(c.rope))),
          gated_mlp<"middle", "output">(c, w));
    });
  }
};

}  // namespace stagecraft
