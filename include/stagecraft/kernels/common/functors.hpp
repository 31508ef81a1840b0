#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/core/host_device.hpp"

namespace stagecraft {

/// x / (1 + exp(-u)). The GPU's approximations err far less than its 16-bit results round.
STAGECRAFT_HOST_DEVICE inline float times_logistic(float x, float u) {
#ifdef __CUDA_ARCH__
  float power = 0;
  float inverse = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(u * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
  return __fmul_rn(x, inverse);
#else
  return x / (1 + expf(-u));
#endif
}

/// The built-in activations. The kind is a value, so that they all share one kernel.
struct activation {
  enum kind_type : std::uint8_t { identity, silu, gelu, gelu_tanh, relu };

  kind_type kind = identity;

  STAGECRAFT_HOST_DEVICE float operator()(float x) const {
    switch (kind) {
      case silu:
        return times_logistic(x, x);
      case gelu:
        return 0.5F * x * erfcf(-0.70710678F * x);
      case gelu_tanh:  // (1 + tanh u) / 2 is the logistic function of 2u.
        return times_logistic(x, 1.59576912F * x * fmaf(0.044715F * x, x, 1));
      case relu:
        return x < 0 ? 0 : x;
      case identity:
        break;
    }
    return x;
  }
};

template <class Activation = activation>
struct gated {
  Activation function;

  STAGECRAFT_HOST_DEVICE float operator()(float gate, float up) const { return function(gate) * up; }
};

struct times {
  float factor = 1;

  STAGECRAFT_HOST_DEVICE float operator()(float x) const { return x * factor; }
};

struct clipped {
  float limit = 0;

  STAGECRAFT_HOST_DEVICE float operator()(float x) const {
    return x > limit ? limit : (x < -limit ? -limit : x);
  }
};

struct softly_capped {
  float cap = 1;

  STAGECRAFT_HOST_DEVICE float operator()(float x) const { return cap * tanhf(x / cap); }
};

}  // namespace stagecraft
