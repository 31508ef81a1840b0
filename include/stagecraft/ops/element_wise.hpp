#pragma once

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/kernels/cpu/map.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/map.cuh"
#endif

namespace stagecraft {

namespace detail {

/// Runs an epilogue as a kernel of its own.
template <class Tail>
tensor lower_map(auto& plan, const tensor& input, const Tail& tail) {
  const tensor output = plan.allocate(tail.output_width(input), input.rows, input.type);
  plan.launch(map_call<Tail>{input, tail, output});
  return output;
}

}  // namespace detail

/// Applies a host-and-device functor `float(float)` to each element.
template <fixed_string In, fixed_string Out, class Function = activation>
class element_wise : public tensor_op<"element_wise", role::element_wise, Out, In> {
 public:
  explicit element_wise(Function function = {}) : function_(function) {}

  tensor lower(auto& plan, const tensor& input) const {
    return detail::lower_map(plan, input, join(epilogue<>{}, &input));
  }

  template <class Binary>
  epilogue<Binary, Function> join(const epilogue<Binary>& tail, const tensor* /*input*/) const {
    return {.paired = tail.paired, .binary = tail.binary, .unary = function_};
  }

 private:
  Function function_;
};

/// An `element_wise` that never joins a linear, which would compile the GPU's matrix kernels again for its
/// functor.
template <fixed_string In, fixed_string Out, class Function>
struct lone_element_wise : element_wise<In, Out, Function> {
  static constexpr role fusion_role = role::alone;
  static constexpr bool takes_shares = true;

  explicit lone_element_wise(Function function) : element_wise<In, Out, Function>(function) {}
};

/// Applies a host-and-device functor `float(float, float)` to element `i` of each half of a row, which
/// halves its width.
template <fixed_string In, fixed_string Out, class Function = gated<>>
class pair_wise : public tensor_op<"pair_wise", role::pair_wise, Out, In> {
 public:
  explicit pair_wise(Function function = {}) : function_(function) {}

  tensor lower(auto& plan, const tensor& input) const {
    return detail::lower_map(plan, input, join(epilogue<>{}, &input));
  }

  epilogue<Function> join(const epilogue<>& /*tail*/, const tensor* /*input*/) const {
    return {.paired = true, .binary = function_};
  }

 private:
  Function function_;
};

template <fixed_string A, fixed_string B, fixed_string Out>
struct add : tensor_op<"add", role::residual, Out, A, B> {
  tensor lower(auto& plan, const tensor& a, const tensor& b) const {
    return detail::lower_map(plan, a, join(epilogue<>{}, nullptr, &b));
  }

  template <class Tail>
  Tail join(Tail tail, const tensor* a, const tensor* b) const {
    tail.residual = a != nullptr ? *a : *b;
    return tail;
  }
};

}  // namespace stagecraft
