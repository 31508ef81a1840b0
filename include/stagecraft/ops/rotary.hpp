#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>
#include <vector>

#include "stagecraft/ops/head_wise.hpp"

namespace stagecraft {

/// Slows the long wavelengths by `factor`, keeps the short ones, and blends between.
struct llama3_scaling {
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int original_max_position_embeddings = 0;
};

struct rotary_settings {
  head_shape shape;
  double theta = 10000;
  std::optional<llama3_scaling> scaling = {};

  /// Radians per position, for each pair of a head.
  [[nodiscard]] std::vector<float> frequencies() const {
    require(shape.head_size % 2 == 0, "rotary: head_dim is {}; it must be even", shape.head_size);
    std::vector<float> all(shape.head_size / 2);
    for (int i = 0; i < shape.head_size / 2; ++i) {
      // Rounded step by step as in transformers: far into a context, a frequency's last bit shows.
      const float exponent = static_cast<float>(2 * i) / static_cast<float>(shape.head_size);
      const double plain = 1 / static_cast<float>(std::pow(theta, double{exponent}));
      all[i] = static_cast<float>(scaling ? scaled(plain, *scaling) : plain);
    }
    return all;
  }

 private:
  static double scaled(double frequency, const llama3_scaling& by) {
    const double turns = by.original_max_position_embeddings * frequency / (2 * std::numbers::pi);
    const double kept =
        std::clamp((turns - by.low_freq_factor) / (by.high_freq_factor - by.low_freq_factor), 0.0, 1.0);
    return (kept * frequency) + ((1 - kept) * frequency / by.factor);
  }
};

/// Rotates each query and key head by its token's position, pairing elements `i` and `i + head_size / 2`.
template <fixed_string In, fixed_string Out>
class rotary : public tensor_op<"rotary", role::head_rotation, Out, In> {
 public:
  explicit rotary(const rotary_settings& settings)
      : shape_(settings.shape), frequencies_(settings.frequencies()) {}

  tensor lower(auto& plan, const tensor& input) const { return detail::lower_head_wise(plan, input, *this); }

  void join(auto& plan, heads_call& call) const {
    detail::agree_on_heads("rotary", call, shape_);
    call.transform.frequencies = plan.constant(frequencies_);
  }

 private:
  head_shape shape_;
  std::vector<float> frequencies_;
};

}  // namespace stagecraft
