#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <optional>
#include <variant>
#include <vector>

#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

/// A rotary embedding as kernels take it. Pair `i` of a head turns by position * frequency(i), in fp32.
struct rotation {
  const float* frequencies = nullptr;  ///< [2][pairs]: for a short sequence, then for a long one.
  int pairs = 0;                       ///< The elements past 2 * pairs are left alone.
  bool interleaved = false;            ///< Pairs are (2i, 2i + 1), not (i, i + pairs).
  float multiplier = 1;                ///< Of the cosine and the sine.
  int longest_short = 0;               ///< 0 if length does not matter.
  float dynamic_factor = 0;            ///< If set, a long sequence's frequencies also fall with its length.

  [[nodiscard]] STAGECRAFT_HOST_DEVICE float frequency(int pair, int planned_length) const {
    if (longest_short == 0 || planned_length <= longest_short) return frequencies[pair];
    if (dynamic_factor == 0) return frequencies[pairs + pair];
    const float stretch =
        fmaf(dynamic_factor,
             static_cast<float>(planned_length - longest_short) / static_cast<float>(longest_short), 1);
    return frequencies[pairs + pair] *
           exp2f(log2f(stretch) * static_cast<float>(pair) / static_cast<float>(1 - pairs));
  }

  /// Every element of a head is in one pair, whether that turns or not.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int first_of(int pair) const {
    return interleaved || pair >= pairs ? 2 * pair : pair;
  }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int second_of(int pair) const {
    return interleaved || pair >= pairs ? (2 * pair) + 1 : pair + pairs;
  }
};

// The kinds of scaling, with the fields of a config's `rope_scaling`.

struct linear_scaling {
  double factor = 1;
};

/// Raises theta with the length of a sequence that passes `max_position_embeddings`.
struct dynamic_scaling {
  double factor = 1;
  int max_position_embeddings = 0;
};

struct yarn_scaling {
  double factor = 1;
  int original_max_position_embeddings = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  double mscale = 0;  ///< Used only with `mscale_all_dim`.
  double mscale_all_dim = 0;
  std::optional<double> attention_factor = {};
};

struct llama3_scaling {
  double factor = 1;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int original_max_position_embeddings = 0;
};

struct longrope_scaling {
  std::vector<double> short_factor;
  std::vector<double> long_factor;
  double factor = 1;
  int original_max_position_embeddings = 0;
  std::optional<double> attention_factor = {};
};

using rotary_scaling = std::variant<std::monostate, linear_scaling, dynamic_scaling, yarn_scaling,
                                    llama3_scaling, longrope_scaling>;

/// Works out a `rotation` on the host.
class rotation_table {
 public:
  /// `width` is how many elements of each head turn.
  rotation_table(int width, double theta, const rotary_scaling& scaling = {}, bool interleaved = false)
      : settings_{.pairs = width / 2, .interleaved = interleaved}, theta_(theta) {
    require(width > 0 && width % 2 == 0, "rotary: the rotated width is {}; it must be even and above 0",
            width);
    for (int i = 0; i < width; ++i) {
      // Rounded step by step as in transformers: far into a context, a frequency's last bit shows.
      const float exponent = static_cast<float>(2 * (i % settings_.pairs)) / static_cast<float>(width);
      frequencies_.push_back(1 / static_cast<float>(std::pow(theta, double{exponent})));
    }
    std::visit([this](const auto& kind) { scale(kind); }, scaling);
  }

  /// Copy these to the back end's memory, and pass their address to `view`.
  [[nodiscard]] const std::vector<float>& frequencies() const { return frequencies_; }

  [[nodiscard]] rotation view(const float* address) const {
    rotation result = settings_;
    result.frequencies = address;
    return result;
  }

 private:
  /// Divides each frequency by `factor`, to the degree `degree(pair, frequency)` from 0 to 1.
  void slow_down(double factor, const auto& degree) {
    for (std::size_t i = 0; i < frequencies_.size(); ++i) {
      const double frequency = frequencies_[i];
      const double t = std::clamp(degree(static_cast<int>(i) % settings_.pairs, frequency), 0.0, 1.0);
      frequencies_[i] = static_cast<float>(((1 - t) * frequency) + (t * frequency / factor));
    }
  }

  void scale(std::monostate /*none*/) {}

  void scale(const linear_scaling& by) {
    slow_down(by.factor, [](int, double) { return 1.0; });
  }

  void scale(const dynamic_scaling& by) {
    require(settings_.pairs > 1, "rotary: dynamic scaling needs a rotated width above 2");
    settings_.longest_short = by.max_position_embeddings;
    settings_.dynamic_factor = static_cast<float>(by.factor);
  }

  void scale(const yarn_scaling& by) {
    const auto pair_with = [&](double turns) {
      return settings_.pairs *
             std::log(by.original_max_position_embeddings / (2 * std::numbers::pi * turns)) /
             std::log(theta_);
    };
    const double low =
        std::max(by.truncate ? std::floor(pair_with(by.beta_fast)) : pair_with(by.beta_fast), 0.0);
    const double high = std::min(by.truncate ? std::ceil(pair_with(by.beta_slow)) : pair_with(by.beta_slow),
                                 (2.0 * settings_.pairs) - 1);
    slow_down(by.factor, [&](int pair, double) { return (pair - low) / (high == low ? 0.001 : high - low); });
    const auto gain = [&](double weight) {
      return by.factor <= 1 ? 1 : (0.1 * weight * std::log(by.factor)) + 1;
    };
    const bool weighted = by.mscale != 0 && by.mscale_all_dim != 0;
    settings_.multiplier = static_cast<float>(
        by.attention_factor.value_or(weighted ? gain(by.mscale) / gain(by.mscale_all_dim) : gain(1)));
  }

  void scale(const llama3_scaling& by) {
    slow_down(by.factor, [&](int, double frequency) {
      const double turns = by.original_max_position_embeddings * frequency / (2 * std::numbers::pi);
      return (by.high_freq_factor - turns) / (by.high_freq_factor - by.low_freq_factor);
    });
  }

  void scale(const longrope_scaling& by) {
    const std::size_t pairs = settings_.pairs;
    require(by.short_factor.size() == pairs && by.long_factor.size() == pairs,
            "rotary: short_factor and long_factor have {} and {} entries; {} pairs turn",
            by.short_factor.size(), by.long_factor.size(), pairs);
    for (std::size_t i = 0; i < pairs; ++i) {
      frequencies_[i] /= static_cast<float>(by.short_factor[i]);
      frequencies_[pairs + i] /= static_cast<float>(by.long_factor[i]);
    }
    settings_.longest_short = by.original_max_position_embeddings;
    const double gain =
        by.factor <= 1 ? 1
                       : std::sqrt(1 + (std::log(by.factor) / std::log(by.original_max_position_embeddings)));
    settings_.multiplier = static_cast<float>(by.attention_factor.value_or(gain));
  }

  rotation settings_;
  double theta_;
  std::vector<float> frequencies_;
};

}  // namespace stagecraft
