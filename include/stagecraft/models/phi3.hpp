#pragma once

#include <string_view>

#include "stagecraft/layers/windowed_decoder.hpp"

namespace stagecraft {

/// Phi-3, and Phi-4 of the same form: Llama with packed projections.
struct phi3 : windowed_family {
  static constexpr std::string_view model_type = "phi3";

  static windowed_config read(const config& file) {
    windowed_config c(
        llama_config::read(file, {.hidden_size = 3072,
                                  .intermediate_size = 8192,
                                  .vocab_size = 32064,
                                  .max_position_embeddings = 4096,
                                  .rms_norm_eps = 1e-5,
                                  .rope = {.original_positions = 4096, .old_longrope_names = true},
                                  .partial_rotation = true,
                                  .reads_attention_bias = false,
                                  .reads_mlp_bias = false}));
    c.packed_qkv = "qkv_proj";
    c.packed_gate_up = "gate_up_proj";
    c.read_one_window(file, windowed_config::read_window_size(file, 0));
    return c;
  }
};

}  // namespace stagecraft
