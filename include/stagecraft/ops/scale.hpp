#pragma once

#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/ops/element_wise.hpp"

namespace stagecraft {

/// Multiplies each element by a factor, which is first rounded to the elements' type.
template <fixed_string In, fixed_string Out>
class scale_by : public tensor_op<"scale_by", role::alone, Out, In> {
 public:
  static constexpr bool takes_shares = true;

  explicit scale_by(float factor) : factor_(factor) {}

  tensor lower(auto& plan, const tensor& input) const {
    float stored = 0;
    times function;
    detail::convert(&factor_, element_type::f32, &stored, input.type, 1);
    detail::convert(&stored, input.type, &function.factor, element_type::f32, 1);
    return element_wise<In, Out, times>(function).lower(plan, input);
  }

 private:
  float factor_;
};

}  // namespace stagecraft
