#pragma once

#include <cstddef>

#include "stagecraft/kernels/native/place_piece.hpp"
#include "stagecraft/kernels/native/step.hpp"

namespace stagecraft::native_kernels {

/// Widens a piece of a checkpoint to fp32 and puts it in its place in a row-major weight.
inline void store_piece(const weight_piece& piece, const std::byte* bytes) {
  if (piece.type == element_type::f32) place_piece(piece, reinterpret_cast<const float*>(bytes));
  if (piece.type == element_type::bf16) place_piece(piece, reinterpret_cast<const Eigen::bfloat16*>(bytes));
  if (piece.type == element_type::f16) place_piece(piece, reinterpret_cast<const Eigen::half*>(bytes));
}

}  // namespace stagecraft::native_kernels
