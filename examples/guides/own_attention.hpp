#pragma once

#include <cmath>

#include "stagecraft/api/edits.hpp"
#include "stagecraft/layers/decoder_config.hpp"
#include "stagecraft/ops/attention.hpp"
#include "stagecraft/ops/rotary.hpp"

namespace guide {

using namespace stagecraft;

/// A query sees the first four keys, and the last `recent`.
struct first_and_recent {
  int recent = 0;

  [[nodiscard]] STAGECRAFT_HOST_DEVICE float score(float scaled, const score_place& at) const {
    return at.key < 4 || at.query - at.key < recent ? scaled : -INFINITY;
  }
};

/// Gives these layers of a Llama that attention.
inline model_edit with_short_memory(const llama_config& c, const std::vector<int>& layers, int recent) {
  return replace_ops(layers, [c, recent](int /*layer*/) {
    return block<in<"qkv">, out<"attention.attended">>(
        rotary<"qkv", "rotated">(c.rope),
        attention<"rotated", "attention.attended", first_and_recent>(c.attention, {recent}));
  });
}

}  // namespace guide
