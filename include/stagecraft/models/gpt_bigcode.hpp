#pragma once

#include <string_view>

#include "stagecraft/models/gpt2.hpp"

namespace stagecraft {

/// StarCoder and SantaCoder: GPT-2 with one KV head, and matrices stored the usual way.
struct gpt_bigcode : gpt2 {
  static constexpr std::string_view model_type = "gpt_bigcode";

  static classic_config read(const config& file) {
    classic_config c = gpt2::read(file);
    if (file.get("multi_query", true)) c.attention.kv_heads = 1;
    c.transposed = false;
    c.grouped_qkv = true;
    return c;
  }
};

}  // namespace stagecraft
