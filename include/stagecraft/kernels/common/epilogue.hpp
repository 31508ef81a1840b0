#pragma once

#include "stagecraft/core/require.hpp"
#include "stagecraft/core/tensor.hpp"
#include "stagecraft/kernels/common/functors.hpp"

namespace stagecraft {

/// What happens to values before they are stored, in order: a function of element `i` of each half of the
/// row (if `paired`), a function of each element, and the addition of a residual (if it has a width).
template <class Binary = gated<>, class Unary = activation>
struct epilogue {
  bool paired = false;
  Binary binary = {};
  Unary unary = {};
  tensor residual = {};

  /// `round` is applied wherever a separate kernel would have stored, so fusing changes no bit.
  template <class Round>
  STAGECRAFT_HOST_DEVICE float operator()(float value, float partner, float residual_value,
                                          Round round) const {
    value = round(value);
    if (paired) value = round(binary(value, round(partner)));
    value = round(unary(value));
    return residual.width > 0 ? value + residual_value : value;
  }

  /// The width of the result for rows shaped like `input`. Throws if they do not fit.
  [[nodiscard]] int output_width(const tensor& input) const {
    require(!paired || input.width % 2 == 0, "pair_wise: the width is {}; it must be even", input.width);
    const int width = paired ? input.width / 2 : input.width;
    if (residual.width > 0) {
      require(residual.width == width, "add: the widths are {} and {}", width, residual.width);
      require(residual.type == input.type && residual.rows == input.rows,
              "add: the inputs differ in element type or in their rows");
    }
    return width;
  }
};

}  // namespace stagecraft
