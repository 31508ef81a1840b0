#pragma once

#include <concepts>

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/cpu/step.hpp"

namespace stagecraft {
namespace cpu_kernels {

/// An epilogue with its types erased, so that a user's functor compiles one small loop and no kernel. Linears
/// run it on their sums while those are still in cache, and `map` runs the same code, so both give the same
/// bits.
class row_epilogue {
 public:
  template <class Tail>
  row_epilogue(const Tail& tail, const tensor& output)
      : paired(tail.paired), tail_(&tail), apply_(&apply<Tail>), residual_(tail.residual), output_(output) {}

  /// Makes `count` outputs of a row from `first` on. It overwrites `values`, `partners` and `spare`.
  void operator()(const routines& math, float* values, float* partners, float* spare, int row, int first,
                  int count) const {
    apply_(tail_, math, values, partners, count, output_.type);
    if (residual_.width > 0) {
      math.load(residual_, row, first, count, spare);
      math.add(values, spare, count, output_.type);
    }
    math.store(values, count, output_, row, first);
  }

  [[nodiscard]] const tensor& residual() const { return residual_; }

  bool paired;

 private:
  template <class Tail>
  static void apply(const void* erased, const routines& math, float* values, float* partners, int count,
                    element_type type) {
    const Tail& tail = *static_cast<const Tail*>(erased);
    if constexpr (std::same_as<decltype(tail.binary), gated<>>) {
      if (tail.paired) math.activate(values, partners, count, tail.binary.function, type);
    } else if (tail.paired) {
      math.round(values, count, type);
      math.round(partners, count, type);
      for (int i = 0; i < count; ++i) values[i] = tail.binary(values[i], partners[i]);
    }
    if constexpr (std::same_as<decltype(tail.unary), activation>) {
      if (tail.unary.kind != activation::identity) math.activate(values, nullptr, count, tail.unary, type);
    } else {
      math.round(values, count, type);
      for (int i = 0; i < count; ++i) values[i] = tail.unary(values[i]);
    }
  }

  const void* tail_;
  void (*apply_)(const void*, const routines&, float*, float*, int, element_type);
  tensor residual_;
  tensor output_;
};

inline void map_rows(const tensor& input, const row_epilogue& finish, const step& on) {
  const int width = finish.paired ? input.width / 2 : input.width;
  on.parallel_rows(on.batch.rows_of(input), width, [&](carver& memory) {
    return [&, values = memory.take(width), partners = memory.take(width)](int row) {
      on.math.load(input, row, 0, width, values);
      if (finish.paired) on.math.load(input, row, width, width, partners);
      finish(on.math, values, partners, partners, row, 0, width);
    };
  });
}

}  // namespace cpu_kernels

template <class Tail>
auto kernel_for(cpu /*backend*/, const map_call<Tail>& /*call*/) {
  return [](const map_call<Tail>& call, const cpu::step& on) {
    cpu_kernels::map_rows(call.input, cpu_kernels::row_epilogue(call.tail, call.output), on);
  };
}

}  // namespace stagecraft
