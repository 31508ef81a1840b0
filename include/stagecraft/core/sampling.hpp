#pragma once

#include <cstdint>

namespace stagecraft {

struct sampling_settings {
  float temperature = 0;   ///< 0 is greedy: the lowest id among the largest logits.
  std::uint64_t seed = 0;  ///< With a token's position, this alone decides the random draw.
};

}  // namespace stagecraft
