#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <thrust/device_ptr.h>

#include <cstdint>
#include <type_traits>
#include <utility>

#include "stagecraft/core/tensor_rows.hpp"

namespace stagecraft {

template <>
struct element_type_of<__nv_bfloat16> : std::integral_constant<element_type, element_type::bf16> {};
template <>
struct element_type_of<__half> : std::integral_constant<element_type, element_type::f16> {};

/// The two ends of a tensor on the GPU, for Thrust's algorithms and its vectors' constructors.
template <class Scalar>
std::pair<thrust::device_ptr<Scalar>, thrust::device_ptr<Scalar>> to_thrust(const tensor& values, int rows) {
  const thrust::device_ptr<Scalar> first(typed_data<Scalar>(values));
  return {first, first + values.elements(rows)};
}

/// A view of any Thrust vector, in rows of `width`.
template <class Vector>
tensor_rows from_thrust(Vector& vector, int width) {
  return rows_at(thrust::raw_pointer_cast(vector.data()), element_type_of<typename Vector::value_type>::value,
                 static_cast<std::int64_t>(vector.size()), width);
}

}  // namespace stagecraft
