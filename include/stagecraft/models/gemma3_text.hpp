#pragma once

#include <string_view>

#include "stagecraft/layers/gemma_decoder.hpp"

namespace stagecraft {

/// Gemma 3 for text alone: norms on query and key heads, and a rotation of their own for layers with a
/// window.
struct gemma3_text : gemma_family {
  static constexpr std::string_view model_type = "gemma3_text";

  static gemma_config read(const config& file) {
    require_unset(file, "attn_logit_softcapping");
    if (file.has("rope_scaling") && file.has("rope_parameters"))
      file.reject("rope_scaling", "none beside rope_parameters");
    gemma_config c = gemma_config::read(file, 262208, 131072, 1e6, file.size("sliding_window_pattern", 6));
    c.head_norms = true;
    c.final_logit_softcapping = read_unless_null(file, "final_logit_softcapping", 0);
    c.max_position_embeddings =
        file.size("max_position_embeddings", 131072);  // It counts the scaling already.
    c.local_rope = rotary_config(file, c.attention, c.max_position_embeddings,
                                 {.theta_key = "rope_local_base_freq", .for_windows = true})
                       .settings;
    return c;
  }
};

}  // namespace stagecraft
