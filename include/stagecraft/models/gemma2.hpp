#pragma once

#include <string_view>

#include "stagecraft/layers/gemma_decoder.hpp"

namespace stagecraft {

/// Gemma 2: soft caps on scores and logits, and a window on every other layer.
struct gemma2 : gemma_family {
  static constexpr std::string_view model_type = "gemma2";

  static gemma_config read(const config& file) {
    gemma_config c = gemma_config::read(file, 256000, 8192, 10000, 2);
    c.attn_logit_softcapping = read_unless_null(file, "attn_logit_softcapping", 50);
    c.final_logit_softcapping = read_unless_null(file, "final_logit_softcapping", 30);
    return c;
  }
};

}  // namespace stagecraft
