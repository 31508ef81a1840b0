#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/sampling.hpp"
#include "stagecraft/kernels/common/gumbel.hpp"

/// The order of tokens and their probability mass, as integers, so that no result depends on how a back end
/// divides a row.
namespace stagecraft {

/// Keys are ordered as their floats are. -0 ties with 0, and NaN is greatest.
STAGECRAFT_HOST_DEVICE inline std::uint32_t key_of(float value) {
  if (std::isnan(value)) return ~0U;
  value += 0.0F;
  std::uint32_t raw = 0;
  memcpy(&raw, &value, sizeof(raw));
  return (raw >> 31U) != 0 ? ~raw : raw | 0x80000000U;
}

STAGECRAFT_HOST_DEVICE inline float value_of_key(std::uint32_t key) {
  const std::uint32_t raw = (key >> 31U) != 0 ? key & 0x7fffffffU : ~key;
  float value = 0;
  memcpy(&value, &raw, sizeof(raw));
  return value;
}

/// A value and a token as one integer, greater for a greater value and then for a lower id.
struct ranked_token {
  using bits = unsigned long long;

  STAGECRAFT_HOST_DEVICE static bits make(float value, token_id token) {
    return (bits{key_of(value)} << 32U) | ~static_cast<std::uint32_t>(token);
  }
  /// Below every token with this value, and above those with less.
  STAGECRAFT_HOST_DEVICE static bits least_with(float value) { return bits{key_of(value)} << 32U; }
  STAGECRAFT_HOST_DEVICE static float value_of(bits rank) { return value_of_key(rank >> 32U); }
  /// `no_token` for NaN, for minus infinity and for the rank 0.
  STAGECRAFT_HOST_DEVICE static token_id token_of(bits rank) {
    return value_of(rank) > -INFINITY ? static_cast<token_id>(~static_cast<std::uint32_t>(rank)) : no_token;
  }
};

/// A token's probability, in units of 2^-40 of the best token's.
class token_mass {
 public:
  using units = unsigned long long;
  static constexpr int most_tokens = 1 << 23;  ///< So that a row's sum fits.

  STAGECRAFT_HOST_DEVICE token_mass(float largest, float temperature)
      : largest_(largest), scale_(fminf(1.44269504F / temperature, FLT_MAX)) {}

  /// The largest logit must be finite.
  STAGECRAFT_HOST_DEVICE units operator()(float logit) const {
    return static_cast<units>(exp2f((logit - largest_) * scale_) * best);
  }
  /// Also for a largest logit of infinity, which leaves the finite ones nothing.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE units of_any(float logit) const {
    return logit == largest_ ? static_cast<units>(best) : (*this)(logit);
  }

  /// The logit of a token with `ratio` times the best one's probability.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE float logit_at(float ratio) const {
    return largest_ + (log2f(ratio) / scale_);
  }

  /// How often the probability halves when a logit falls by `distance`.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE float halvings_over(float distance) const { return distance * scale_; }

  /// At a temperature of 1, where `total` is the sum of `of_any` over the row.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE float logprob(float logit, units total) const {
    return (logit == largest_ ? 0 : logit - largest_) - logf(static_cast<float>(total) / best);
  }

  /// Top-p keeps a token if those ranked above it have less mass than this.
  STAGECRAFT_HOST_DEVICE static units nucleus(float top_p, units total) {
    return static_cast<units>(fmax(1.0, ceil(static_cast<double>(top_p) * static_cast<double>(total))));
  }

 private:
  static constexpr float best = 0x1p40F;

  float largest_;
  float scale_;
};

}  // namespace stagecraft
