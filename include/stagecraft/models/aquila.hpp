#pragma once

#include <string_view>

#include "stagecraft/models/llama.hpp"

namespace stagecraft {

/// Aquila 1 and 2: Llama with other defaults.
struct aquila : llama {
  static constexpr std::string_view model_type = "aquila";

  static llama_config read(const config& file) {
    return llama_config::read(file,
                              {.vocab_size = 100008, .reads_attention_bias = false, .reads_mlp_bias = false});
  }
};

}  // namespace stagecraft
