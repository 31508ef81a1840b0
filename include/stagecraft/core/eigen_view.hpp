#pragma once

#include "stagecraft/core/eigen.hpp"

#include <type_traits>

#include "stagecraft/core/tensor_rows.hpp"

namespace stagecraft {

template <>
struct element_type_of<Eigen::bfloat16> : std::integral_constant<element_type, element_type::bf16> {};
template <>
struct element_type_of<Eigen::half> : std::integral_constant<element_type, element_type::f16> {};

/// The rows of a tensor on the host, as `float`, `Eigen::bfloat16` or `Eigen::half`.
template <class Scalar = float>
auto to_eigen(const tensor& values, int rows) {
  using matrix = Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  return Eigen::Map<matrix>(typed_data<Scalar>(values), rows, values.width);
}

/// A view of a matrix or map whose rows lie end to end.
template <class Dense>
tensor_rows from_eigen(Dense& matrix) {
  require((matrix.cols() <= 1 || matrix.colStride() == 1) &&
              (matrix.rows() <= 1 || matrix.rowStride() == matrix.cols()),
          "the matrix must be row-major, with no gaps");
  return rows_at(matrix.data(), element_type_of<typename Dense::Scalar>::value, matrix.size(), matrix.cols());
}

}  // namespace stagecraft
