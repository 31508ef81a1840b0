#pragma once

#include <cstdint>
#include <string_view>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/tensor.hpp"
#include "stagecraft/core/weight.hpp"
#include "stagecraft/kernels/common/epilogue.hpp"

/// The arguments of each kernel, as every back end takes them. A null pointer leaves its part out. Weight
/// vectors have the element type of the weights.
namespace stagecraft {

struct embedding_call {
  static constexpr std::string_view kernel_name = "embedding";
  weight_view table;
  bool by_position = false;
  tensor output;
  int first_id = 0;  ///< Of a tensor rank's part of the table.

  /// Negative for a token that another rank holds, whose output is zeros.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int row_of(const batch_view& batch, int token) const {
    const int row = by_position ? batch.positions[token] : batch.id(token) - first_id;
    return row < table.rows ? row : -1;
  }
};

/// Copies the row of each token that has an output.
struct gather_call {
  static constexpr std::string_view kernel_name = "gather";
  tensor input;
  tensor output;
};

struct norm_settings {
  const void* weight = nullptr;
  const void* bias = nullptr;
  float epsilon = 0;
  bool centred = false;  ///< LayerNorm subtracts the mean; RMSNorm does not.
  bool enabled = false;
  float weight_offset = 0;  ///< Added to each weight, in fp32.
};

struct norm_call {
  static constexpr std::string_view kernel_name = "norm";
  tensor input;
  norm_settings norm;
  tensor output;
};

template <class Tail = epilogue<>>
struct map_call {
  static constexpr std::string_view kernel_name = "map";
  tensor input;
  Tail tail;
  tensor output;
};

/// output = tail(norm(input) * weight' + bias)
template <class Tail = epilogue<>>
struct linear_call {
  static constexpr std::string_view kernel_name = "linear";
  tensor input = {};
  norm_settings norm = {};
  weight_view weight = {};
  const void* bias = nullptr;
  Tail tail = {};
  tensor output = {};
  /// Of the input's size, if that must be reordered or rounded for the weight first. A reordered one has no
  /// norm; a rounded one may, at any number of rows.
  void* scratch = nullptr;

  template <class OtherTail>
  [[nodiscard]] linear_call<OtherTail> with(const OtherTail& other) const {
    return {input, norm, weight, bias, other, output, scratch};
  }
};

}  // namespace stagecraft
