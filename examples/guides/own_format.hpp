#pragma once

#include <cmath>
#include <string_view>

#include "stagecraft/dispatch/backend.hpp"

namespace guide {

/// A sign, and eight sizes that lie closer together near zero.
struct squares : stagecraft::format_defaults {
  static constexpr std::string_view name = "squares";
  static constexpr int bits = 4;
  static constexpr float largest = 49;

  STAGECRAFT_HOST_DEVICE static float level(unsigned code) {
    const auto root = static_cast<float>(code % 8);
    return code < 8 ? root * root : -root * root;
  }
  STAGECRAFT_HOST_DEVICE static unsigned nearest(float level) {
    return (level < 0 ? 8 : 0) + static_cast<unsigned>(fminf(sqrtf(fabsf(level)) + 0.5F, 7));
  }
};

struct cuda_with_squares : stagecraft::cuda {
  using formats = stagecraft::cuda::formats::with<squares>;
};

}  // namespace guide
