#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/native/heads.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {

inline auto kernel_for(native /*backend*/, const attention_call& /*call*/) {
  return [](const attention_call& call, const native::step& step) {
    using namespace native_kernels;
    const int size = call.shape.head_size;
    const int tokens = step.batch.tokens;
    const float scale = 1 / std::sqrt(static_cast<float>(size));
    step.parallel_for(call.shape.heads * tokens, [&](int task) {
      const int head = task / tokens;
      const int token = task % tokens;
      const int* pages = step.batch.pages_of(step.batch.sequence_of[token]);
      const auto cached = [&](const void* pool, int position) {
        return vector_at(
            static_cast<const float*>(pool) + call.cache.offset(pages, position, head / call.shape.group()),
            size);
      };
      const vector_view query = head_of(call.input, token, head, size);
      const auto score = [&](int position) { return query.dot(cached(call.cache.keys, position)) * scale; };

      float largest = -std::numeric_limits<float>::infinity();
      for (int position = 0; position <= step.batch.positions[token]; ++position)
        largest = std::max(largest, score(position));
      vector_view output = head_of(call.output, token, head, size);
      output.setZero();
      double total = 0;
      for (int position = 0; position <= step.batch.positions[token]; ++position) {
        const float weight = std::exp(score(position) - largest);
        output += weight * cached(call.cache.values, position);
        total += weight;
      }
      output /= static_cast<float>(total);
    });
  };
}

}  // namespace stagecraft
