#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/core/formats.hpp"
#include "stagecraft/kernels/common/attention_calls.hpp"
#include "stagecraft/kernels/native/norm.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {
namespace native_kernels {

inline vector_view head_of(const tensor& values, int token, int head, int head_size) {
  return {values.row<float>(token) + (static_cast<std::int64_t>(head) * head_size), head_size};
}

inline void rotate(vector_view head, const rotation& by, int position, int planned_length) {
  for (int pair = 0; pair < by.pairs; ++pair) {
    const float angle = static_cast<float>(position) * by.frequency(pair, planned_length);
    const float cosine = std::cos(angle) * by.multiplier;
    const float sine = std::sin(angle) * by.multiplier;
    const float x = head[by.first_of(pair)];
    const float y = head[by.second_of(pair)];
    head[by.first_of(pair)] = (x * cosine) - (y * sine);
    head[by.second_of(pair)] = (y * cosine) + (x * sine);
  }
}

inline void transform_heads(const heads_call& call, const step& on) {
  const auto [heads, kv_heads, size] = call.shape;
  for (int token = 0; token < on.batch.tokens; ++token) {
    const int position = on.batch.positions[token];
    row_of(call.output, token) = row_of(call.input, token);
    for (int head = 0; head < heads + kv_heads; ++head) {
      const vector_view values = head_of(call.output, token, head, size);
      const void* norm = head < heads ? call.transform.query_norm : call.transform.key_norm;
      if (norm != nullptr) scale_to_unit(values, norm, call.transform.weight_offset, call.transform.epsilon);
      rotate(values, call.transform.rotary, position, on.batch.planned_length(on.batch.sequence_of[token]));
    }
    if (call.cache.keys == nullptr) continue;
    for (int head = 0; head < kv_heads; ++head) {
      const auto offset = call.cache.offset(on.batch.pages_of(on.batch.sequence_of[token]), position, head);
      const auto append = [&](void* pool, int own) {
        vector_view(static_cast<float*>(pool) + offset, call.shape.head_size) =
            head_of(call.output, token, own, call.shape.head_size).unaryExpr([&](float value) {
              return call.cache.in_fp8 ? fp8_format::level(fp8_format::nearest(value)) : value;
            });
      };
      append(call.cache.keys, heads + head);
      append(call.cache.values, heads + kv_heads + head);
    }
  }
}

}  // namespace native_kernels

inline auto kernel_for(native /*backend*/, const heads_call& /*call*/) {
  return &native_kernels::transform_heads;
}

}  // namespace stagecraft
