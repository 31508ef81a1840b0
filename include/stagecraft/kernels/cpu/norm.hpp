#pragma once

#include <utility>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/cpu/step.hpp"

namespace stagecraft {
namespace cpu_kernels {

/// One thread's copy of a norm's weights, as floats.
class row_normaliser {
 public:
  row_normaliser(const norm_settings& norm, int width, element_type type, carver& memory)
      : norm_(norm),
        width_(width),
        type_(type),
        weight_(memory.take(norm.weight != nullptr ? width : 0)),
        bias_(norm.bias != nullptr ? memory.take(width) : nullptr) {}

  /// Normalises a row and rounds it, or leaves it alone if the norm has no weight.
  void operator()(const routines& math, float* values) {
    if (norm_.weight == nullptr) return;
    if (!std::exchange(loaded_, true)) {
      math.widen(norm_.weight, type_, width_, weight_);
      for (int i = 0; norm_.weight_offset != 0 && i < width_; ++i) weight_[i] += norm_.weight_offset;
      if (bias_ != nullptr) math.widen(norm_.bias, type_, width_, bias_);
    }
    math.normalise(values, width_, weight_, bias_, norm_.epsilon, norm_.centred, type_);
  }

 private:
  norm_settings norm_;
  int width_;
  element_type type_;
  float* weight_;
  float* bias_;
  bool loaded_ = false;
};

inline void normalise_rows(const norm_call& call, const step& on) {
  const int width = call.input.width;
  const int rows = on.batch.rows_of(call.input);
  on.parallel_rows(rows, width, [&](carver& memory) {
    float* values = memory.take(width);
    return
        [&, values, normalise = row_normaliser(call.norm, width, on.math.weights, memory)](int row) mutable {
          routines::expect_store(call.output, row, 0, width);
          if (row + 1 < rows) routines::expect_load(call.input, row + 1, 0, width);
          on.math.load(call.input, row, 0, width, values);
          normalise(on.math, values);
          on.math.store(values, width, call.output, row, 0);
        };
  });
}

}  // namespace cpu_kernels

inline auto kernel_for(cpu /*backend*/, const norm_call& /*call*/) { return &cpu_kernels::normalise_rows; }

}  // namespace stagecraft
