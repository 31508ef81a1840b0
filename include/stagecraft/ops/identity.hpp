#pragma once

#include "stagecraft/dispatch/model_op.hpp"

namespace stagecraft {

/// Gives a tensor another name, with no kernel.
template <fixed_string In, fixed_string Out>
struct identity : tensor_op<"identity", role::alone, Out, In> {
  static constexpr bool takes_shares = true;

  tensor lower(auto& /*plan*/, const tensor& input) const { return input; }
};

}  // namespace stagecraft
