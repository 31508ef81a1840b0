#pragma once

#include <concepts>
#include <string_view>

#include "stagecraft/layers/relative_decoder.hpp"

namespace stagecraft {

/// GPT-J: attention and the MLP share one norm, neighbouring elements rotate together, and the head has a
/// bias.
struct gptj {
  static constexpr std::string_view model_type = "gptj";
  static constexpr std::string_view base_prefix = "transformer.";
  static constexpr std::string_view embeddings = "transformer.wte.weight";

  static relative_config read(const config& file) {
    require_setting(file, "tie_word_embeddings", false);
    relative_config c(classic_config::read(file, {.layers = {"n_layer", 28},
                                                  .hidden = {"n_embd", 4096},
                                                  .heads = {"n_head", 16},
                                                  .positions = {"n_positions", 2048},
                                                  .vocab_size = 50400,
                                                  .tie_word_embeddings = false}));
    c.attention_bias = false;
    c.head_bias = true;
    c.parallel_residual = c.shared_norm = true;
    c.rope.width = read_size(file, "rotary_dim", 64, c.attention.head_size);
    if (c.rope.width % 2 != 0) file.reject("rotary_dim", "an even number");
    c.rope.interleaved = true;
    return c;
  }

  static auto operations(const std::derived_from<relative_config> auto& c) {
    return relative_decoder(c, {.embeddings = "wte",
                                .layer = {.attention_norm = "ln_1",
                                          .qkv = "attn",
                                          .output = "attn.out_proj",
                                          .mlp_norm = "",
                                          .up = "mlp.fc_in",
                                          .down = "mlp.fc_out",
                                          .separate_qkv = true}});
  }
};

}  // namespace stagecraft
