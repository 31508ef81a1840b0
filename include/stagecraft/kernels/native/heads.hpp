#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/native/norm.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {
namespace native_kernels {

inline vector_view head_of(const tensor& values, int token, int head, int head_size) {
  return {values.row<float>(token) + (static_cast<std::int64_t>(head) * head_size), head_size};
}

inline void rotate(vector_view head, const float* frequencies, int position) {
  const auto half = head.size() / 2;
  for (int i = 0; i < half; ++i) {
    const float angle = static_cast<float>(position) * frequencies[i];
    const float x = head[i];
    const float y = head[half + i];
    head[i] = (x * std::cos(angle)) - (y * std::sin(angle));
    head[half + i] = (y * std::cos(angle)) + (x * std::sin(angle));
  }
}

}  // namespace native_kernels

inline auto kernel_for(native /*backend*/, const heads_call& /*call*/) {
  return [](const heads_call& call, const native::step& step) {
    using namespace native_kernels;
    const auto [heads, kv_heads, size] = call.shape;
    for (int token = 0; token < step.batch.tokens; ++token) {
      const int position = step.batch.positions[token];
      row_of(call.output, token) = row_of(call.input, token);
      for (int head = 0; head < heads + kv_heads; ++head) {
        const vector_view values = head_of(call.output, token, head, size);
        const void* norm = head < heads ? call.transform.query_norm : call.transform.key_norm;
        if (norm != nullptr) scale_to_unit(values, norm, call.transform.epsilon);
        if (call.transform.frequencies != nullptr) rotate(values, call.transform.frequencies, position);
      }
      if (call.cache.keys == nullptr) continue;
      for (int head = 0; head < kv_heads; ++head) {
        const auto offset =
            call.cache.offset(step.batch.pages_of(step.batch.sequence_of[token]), position, head);
        vector_view(static_cast<float*>(call.cache.keys) + offset, size) =
            head_of(call.output, token, heads + head, size);
        vector_view(static_cast<float*>(call.cache.values) + offset, size) =
            head_of(call.output, token, heads + kv_heads + head, size);
      }
    }
  };
}

}  // namespace stagecraft
