#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "stagecraft/kernels/common/attention_calls.hpp"
#include "stagecraft/kernels/native/heads.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {
namespace native_kernels {

template <class Variant>
void attend_one(const attention_call<Variant>& call, const batch_view& batch, int token, int head) {
  constexpr float masked = -std::numeric_limits<float>::infinity();
  const int size = call.shape.head_size;
  const int position = batch.positions[token];
  const int* pages = batch.pages_of(batch.sequence_of[token]);
  const auto cached = [&](const void* pool, int key) {
    return vector_at(
        static_cast<const float*>(pool) + call.cache.offset(pages, key, head / call.shape.group()), size);
  };
  const vector_view query = head_of(call.input, token, head, size);
  const float scale = call.score_scale();
  const auto score = [&](int key) {
    return score_of(call.variant, query.dot(cached(call.cache.keys, key)) * scale,
                    {head, position, key, static_cast<float>(key - position)});
  };

  float sink = masked;
  if constexpr (has_sink<Variant>) sink = call.variant.sink(head);
  const int first = first_key_of(call.variant, position);
  float largest = sink;
  for (int key = first; key <= position; ++key) largest = std::max(largest, score(key));
  if (largest == masked) largest = 0;
  vector_view output = head_of(call.output, token, head, size);
  output.setZero();
  double total = std::exp(sink - largest);
  for (int key = first; key <= position; ++key) {
    const float weight = std::exp(score(key) - largest);
    output += weight * cached(call.cache.values, key);
    total += weight;
  }
  if (total != 0) output /= static_cast<float>(total);
}

template <class Variant>
void attend(const attention_call<Variant>& call, const step& on) {
  require_head_ratio("attention", call.shape);
  const int tokens = on.batch.tokens;
  on.parallel_for(call.shape.heads * tokens,
                  [&](int task) { attend_one(call, on.batch, task % tokens, task / tokens); });
}

/// The twin of the fused call is `transform_heads` and then `attend`.
template <class Variant>
void attend(const decode_attention_call<Variant>& call, const step& on) = delete;

}  // namespace native_kernels

template <class Variant>
auto kernel_for(native /*backend*/, const attention_call<Variant>& /*call*/) {
  return
      [](const attention_call<Variant>& call, const native::step& on) { native_kernels::attend(call, on); };
}

}  // namespace stagecraft
