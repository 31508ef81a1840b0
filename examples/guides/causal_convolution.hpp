#pragma once

#include "stagecraft/api/edits.hpp"
#include "stagecraft/ops/custom.hpp"

namespace guide {

using namespace stagecraft;

/// One channel of one sequence. The state is the channel's last three inputs.
template <class T>
STAGECRAFT_HOST_DEVICE void convolve(const op_data& data, int sequence, int channel) {
  const float* filter = &data.tables[0][std::size_t{4} * channel];
  for (int index = 0; index < data.pieces(sequence); ++index) {
    const sequence_piece piece = data.piece(sequence, index);
    float window[4] = {};
    for (int i = 0; i < 3 && piece.before != nullptr; ++i) window[i + 1] = piece.before[(3 * channel) + i];
    for (int row = piece.first_row; row < piece.first_row + piece.rows; ++row) {
      for (int i = 0; i < 3; ++i) window[i] = window[i + 1];
      window[3] = static_cast<float>(data.inputs[0].row<T>(row)[channel]);
      float sum = 0;
      for (int i = 0; i < 4; ++i) sum += filter[i] * window[i];
      data.output.row<T>(row)[channel] = static_cast<T>(sum);
    }
    for (int i = 0; i < 3; ++i) piece.after[(3 * channel) + i] = window[i + 1];
  }
}

/// torch.nn.Conv1d(width, width, 4, groups=width), padded on the left.
struct causal_convolution {
  static constexpr fixed_string name = "causal_convolution";

  weights w;

  [[nodiscard]] op_needs needs(int width) const {
    return {.tables = {{w["weight"].name(), {width, 1, 4}}}, .state_floats = 3 * width};
  }

  void operator()(native /*on*/, const op_data& data) const {
    for (int sequence = 0; sequence < data.batch.sequences; ++sequence) {
      for (int channel = 0; channel < data.output.width; ++channel) convolve<float>(data, sequence, channel);
    }
  }
};

/// Adds a convolution of each of these layers' output to that output.
template <class Forms>
model_edit with_convolution(const std::vector<int>& layers) {
  return insert_ops(layers, [](int layer) {
    const weights all;
    const Forms forms{causal_convolution{all["conv"][layer]}};
    return block<in<"output">, out<"sum">>(custom<"output", "convolved", Forms>(forms),
                                           add<"output", "convolved", "sum">());
  });
}

}  // namespace guide
