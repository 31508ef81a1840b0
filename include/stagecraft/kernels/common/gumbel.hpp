#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/sampling.hpp"

namespace stagecraft {

/// The finaliser of SplitMix64.
STAGECRAFT_HOST_DEVICE constexpr std::uint64_t mix_bits(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

/// Adds Gumbel noise to logits, so that the largest score is an exact draw from softmax(logits /
/// temperature). The noise depends only on the seed, the position and the token.
class noisy_score {
 public:
  STAGECRAFT_HOST_DEVICE noisy_score(const sampling_settings& settings, int position)
      : temperature_(settings.temperature),
        stream_(mix_bits(mix_bits(settings.seed) + (golden * (position + 1)))) {}

  STAGECRAFT_HOST_DEVICE float operator()(float logit, token_id token) const {
    if (temperature_ == 0) return logit;
    const auto bits = static_cast<std::uint32_t>(mix_bits(stream_ + (golden * (token + 1))) >> 32U);
    // Small draws win, and are where a float is finest.
    const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
    const float noise = -logf(-log1pf(-uniform));
    return temperature_ < 1 ? fmaf(noise, temperature_, logit) : (logit / temperature_) + noise;
  }

 private:
  static constexpr std::uint64_t golden = 0x9E3779B97F4A7C15ULL;

  float temperature_;
  std::uint64_t stream_;
};

}  // namespace stagecraft
