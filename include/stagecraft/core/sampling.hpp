#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

/// The filters apply after the temperature, in the order of their members, and not to a greedy request.
struct sampling_settings {
  float temperature = 0;   ///< 0 is greedy: the lowest id among the largest logits.
  std::uint64_t seed = 0;  ///< With a token's position, this alone decides the random numbers.
  int top_k = 0;           ///< Keeps the k largest logits, and all that tie with the last. 0 or -1 is off.
  float top_p = 1;         ///< Keeps the fewest best tokens whose probabilities reach this.
  float min_p = 0;         ///< Drops tokens with less than this times the best one's probability.

  [[nodiscard]] STAGECRAFT_HOST_DEVICE bool has_filters() const {
    return temperature > 0 && (top_k > 0 || top_p < 1 || min_p > 0);
  }
};

/// Throws unless every setting is in its range.
inline void check_sampling(const sampling_settings& settings) {
  require(std::isfinite(settings.temperature) && settings.temperature >= 0,
          "temperature is {}; it must be 0 or more", settings.temperature);
  require(settings.top_k >= -1, "top_k is {}; it must be at least 1, or 0 or -1 for no limit",
          settings.top_k);
  require(settings.top_p > 0 && settings.top_p <= 1, "top_p is {}; it must be above 0 and at most 1",
          settings.top_p);
  require(settings.min_p >= 0 && settings.min_p <= 1, "min_p is {}; it must be from 0 to 1", settings.min_p);
}

}  // namespace stagecraft
