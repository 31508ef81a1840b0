#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/host_device.hpp"

namespace stagecraft {

/// What a tensor has a row for: each token of the batch, or each token whose successor is predicted.
enum class row_kind : std::uint8_t { tokens, outputs };

/// What a rank holds of each row of a tensor.
enum class row_share : std::uint8_t {
  whole,
  slice,
  halves,  ///< The same slice of each half.
  heads,   ///< Some query heads, then their key heads, then their value heads.
};

/// A dense, row-major view of activations. The batch gives the number of rows.
struct tensor {
  void* data = nullptr;
  int width = 0;
  element_type type = element_type::f32;
  row_kind rows = row_kind::tokens;
  int buffer = -1;  ///< Its place in the memory plan.
  row_share share = row_share::whole;
  std::int16_t ranks = 1;  ///< That share its rows.

  [[nodiscard]] std::size_t elements(int row_count) const {
    return static_cast<std::size_t>(row_count) * width;
  }

  template <class T>
  [[nodiscard]] STAGECRAFT_HOST_DEVICE T* row(int index) const {
    return static_cast<T*>(data) + (static_cast<std::int64_t>(index) * width);
  }
};

/// Stands for the ids that enter or leave a step. They live in the batch, not in the arena.
struct token_ids {};

}  // namespace stagecraft
