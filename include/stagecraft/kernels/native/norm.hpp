#pragma once

#include <cmath>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft {
namespace native_kernels {

/// Divides by the root of the mean square, and multiplies by `weight` plus `offset`.
inline void scale_to_unit(vector_view values, const void* weight, float offset, float epsilon) {
  const int size = static_cast<int>(values.size());
  values /= std::sqrt((values.squaredNorm() / static_cast<float>(size)) + epsilon);
  values.array() *= vector_at(weight, size).array() + offset;
}

}  // namespace native_kernels

inline auto kernel_for(native /*backend*/, const norm_call& /*call*/) {
  return [](const norm_call& call, const native::step& step) {
    using namespace native_kernels;
    for (int row = 0; row < step.batch.rows_of(call.input); ++row) {
      vector_view values = row_of(call.output, row);
      values = row_of(call.input, row);
      // Not mean(): it peels by address, so its rounding would depend on the row's place in the batch.
      if (call.norm.centred)
        values.array() -= (values.array() + 0).sum() / static_cast<float>(call.input.width);
      scale_to_unit(values, call.norm.weight, call.norm.weight_offset, call.norm.epsilon);
      if (call.norm.bias != nullptr) values += vector_at(call.norm.bias, call.input.width);
    }
  };
}

}  // namespace stagecraft
