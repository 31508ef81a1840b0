#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/layers/decoder.hpp"
#include "stagecraft/layers/gated_mlp.hpp"
#include "stagecraft/layers/rotary_or_alibi.hpp"
#include "stagecraft/layers/self_attention.hpp"

namespace stagecraft {

struct baichuan_config : llama_config {
  alibi_settings alibi;

  void describe(auto& all) const {
    llama_config::describe(all);
    alibi.describe(all);
  }
};

/// Baichuan 1 and 2: Llama with one tensor for Q, K and V. The 13B models have ALiBi, and version 2 has a
/// head of unit rows. No config says either, so they are told by their sizes and by keys that only they have.
struct baichuan : llama_names {
  static constexpr std::string_view model_type = "baichuan";

  static baichuan_config read(const config& file) {
    baichuan_config c{
        llama_config::read(file, {.vocab_size = 64000,
                                  .max_position_embeddings = file.size("model_max_length", 4096),
                                  .reads_attention_bias = false,
                                  .reads_mlp_bias = false}),
        {}};
    c.packed_qkv = "W_pack";
    const auto classes = file.get("architectures", std::vector<std::string>{});
    const bool first_7b = !classes.empty() && classes.front() == "BaiChuanForCausalLM";
    if (c.hidden_size != 4096 && !first_7b) {
      require_unset(file, "rope_scaling");
      c.alibi.bias_max = 8;
      c.extrapolates = true;
    }
    c.unit_head_rows = c.vocab_size == 125696 || file.has("z_loss_weight");
    return c;
  }

  static auto operations(const std::derived_from<baichuan_config> auto& whole) {
    return llama_decoder(whole, [](const auto& c, const weights& w) {
      return block<in<"hidden">, out<"output">>(
          attention_block<"hidden", "middle">(c, w,
                                              rotary_or_alibi<"qkv", "attention.attended">(c.rope, c.alibi)),
          gated_mlp<"middle", "output">(c, w));
    });
  }
};

}  // namespace stagecraft
