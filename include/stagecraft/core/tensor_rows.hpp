#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "stagecraft/core/require.hpp"
#include "stagecraft/core/tensor.hpp"

/// What the conversions to and from other libraries' views share. None of them copies.
namespace stagecraft {

/// A tensor outside a batch.
struct tensor_rows {
  tensor values;
  int rows = 0;
};

template <class Scalar>
struct element_type_of;
template <>
struct element_type_of<float> : std::integral_constant<element_type, element_type::f32> {};

template <class Scalar>
Scalar* typed_data(const tensor& values) {
  require(values.type == element_type_of<Scalar>::value, "the tensor holds {}, not {}", name_of(values.type),
          name_of(element_type_of<Scalar>::value));
  return static_cast<Scalar*>(values.data);
}

inline tensor_rows rows_at(void* data, element_type type, std::int64_t elements, std::int64_t width) {
  require_between("the width of a row", width, 1, std::numeric_limits<int>::max());
  require(elements % width == 0, "{} elements are no whole number of rows of {}", elements, width);
  require_between("the number of rows", elements / width, 0, std::numeric_limits<int>::max());
  return {{data, static_cast<int>(width), type}, static_cast<int>(elements / width)};
}

}  // namespace stagecraft
