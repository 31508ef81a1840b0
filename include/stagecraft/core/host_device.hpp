#pragma once

/// Marks a function that kernels call too. It changes where the function can run, never what it does.
#ifdef __CUDACC__
#define STAGECRAFT_HOST_DEVICE __host__ __device__
#else
#define STAGECRAFT_HOST_DEVICE
#endif

namespace stagecraft {

template <class Integer>
STAGECRAFT_HOST_DEVICE constexpr Integer ceil_div(Integer value, Integer divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Integer>
STAGECRAFT_HOST_DEVICE constexpr Integer round_up(Integer value, Integer multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace stagecraft
