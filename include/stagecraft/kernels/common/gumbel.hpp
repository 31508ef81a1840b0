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
      : logit_scale_(settings.temperature > 1 ? 1 / settings.temperature : 1),
        noise_scale_(fminf(settings.temperature, 1)),
        stream_(mix_bits(mix_bits(settings.seed) + (golden * (position + 1)))) {}

  STAGECRAFT_HOST_DEVICE float operator()(float logit, token_id token) const {
    if (noise_scale_ == 0) return logit;
    // Small draws win, and are where a float is finest.
    const float uniform = fminf((static_cast<float>(random_bits(token)) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
    return with_noise(logit, -logf(-log1pf(-uniform)));
  }

  /// The noise of a token whose bits start with n zeros is below (n + 1) ln 2.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE std::uint32_t random_bits(token_id token) const {
    return static_cast<std::uint32_t>(mix_bits(stream_ + (golden * static_cast<std::uint32_t>(token + 1))) >>
                                      32U);
  }

  /// It never falls as the noise rises. Only factors of at most 1 are used, so that nothing overflows.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE float with_noise(float logit, float noise) const {
    return fmaf(noise, noise_scale_, logit * logit_scale_);
  }

 private:
  static constexpr std::uint64_t golden = 0x9E3779B97F4A7C15ULL;

  float logit_scale_;
  float noise_scale_;
  std::uint64_t stream_;
};

}  // namespace stagecraft
