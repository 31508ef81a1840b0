#pragma once

#include <cstdint>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/tensor.hpp"

namespace stagecraft {

/// Some of a sequence's new tokens, with its state before and after them.
struct sequence_piece {
  int first_row = 0;
  int rows = 0;
  int position = 0;               ///< Of the first.
  const float* before = nullptr;  ///< Null at the start of the sequence. It may be `after`.
  float* after = nullptr;
};

/// What a form of a custom operation works on. The pointers are into its back end's memory, so a kernel can
/// take it by value.
struct op_data {
  static constexpr int most_inputs = 4;
  static constexpr int most_tables = 8;

  batch_view batch;
  tensor inputs[most_inputs] = {};
  tensor output;
  const float* tables[most_tables] = {};
  float* states = nullptr;
  int state_stride = 0;
  void* stream = nullptr;  ///< On the GPU, the `cudaStream_t` to launch on.

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int rows() const {
    return output.rows == row_kind::tokens ? batch.tokens : batch.outputs;
  }

  /// A sequence's new tokens are cut where the cache's pages end, since each page keeps the state after its
  /// last token. That lets the engine share, copy and drop the state with the page.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int pieces(int sequence) const {
    const int last = batch.positions[batch.first_token[sequence + 1] - 1];
    return (last / batch.page_tokens) - (batch.positions[batch.first_token[sequence]] / batch.page_tokens) +
           1;
  }

  /// Take a sequence's pieces in order.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE sequence_piece piece(int sequence, int index) const {
    const int first_row = batch.first_token[sequence];
    const int start = batch.positions[first_row];
    const int end = start + batch.first_token[sequence + 1] - first_row;
    const int page_start = ((start / batch.page_tokens) + index) * batch.page_tokens;
    const int from = index == 0 ? start : page_start;
    const int to = page_start + batch.page_tokens < end ? page_start + batch.page_tokens : end;
    return {first_row + from - start, to - from, from, from > 0 ? state_at(sequence, from - 1) : nullptr,
            state_at(sequence, from)};
  }

 private:
  [[nodiscard]] STAGECRAFT_HOST_DEVICE float* state_at(int sequence, int position) const {
    return states + (std::int64_t{batch.pages_of(sequence)[position / batch.page_tokens]} * state_stride);
  }
};

}  // namespace stagecraft
