#pragma once

#include <string_view>

#include "stagecraft/models/gemma3_text.hpp"

namespace stagecraft {

/// The text part of a Gemma 3 that also sees images.
struct gemma3 : gemma_family {
  static constexpr std::string_view model_type = "gemma3";

  static gemma_config read(const config& file) {
    const config text = file.section("text_config");
    require_unset(text, "final_logit_softcapping");  // transformers applies it only in gemma3_text.
    gemma_config c = gemma3_text::read(text);
    c.tie_word_embeddings = file.get("tie_word_embeddings", true);
    return c;
  }
};

}  // namespace stagecraft
