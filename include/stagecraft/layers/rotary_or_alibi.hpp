#pragma once

#include "stagecraft/graph/list.hpp"
#include "stagecraft/layers/settings.hpp"
#include "stagecraft/ops/attention.hpp"
#include "stagecraft/ops/rotary.hpp"

namespace stagecraft {

struct alibi_settings {
  float bias_max = 0;  ///< 0 if the model rotates instead.
  float factor = 1;    ///< Of the slopes.

  [[nodiscard]] bool enabled() const { return bias_max > 0; }

  void describe(auto& all) const {
    all["alibi"] = enabled();
    if (!enabled()) return;
    all["alibi_bias_max"] = as_written(bias_max);
    all["alibi_factor"] = as_written(factor);
  }
};

/// Causal attention over the queries, keys and values in In, with ALiBi or else after a rotation.
template <fixed_string In, fixed_string Out>
auto rotary_or_alibi(const rotary_settings& rope, const alibi_settings& slopes, float scale = 0) {
  const head_shape& heads = rope.shape;
  return choose(
      slopes.enabled(),
      block<in<In>, out<Out>>(
          attention<In, Out, alibi>(heads, alibi(heads.heads, slopes.bias_max, slopes.factor), scale)),
      block<in<In>, out<Out>>(rotary<In, "rotated">(rope), attention<"rotated", Out>(heads, {}, scale)));
}

}  // namespace stagecraft
