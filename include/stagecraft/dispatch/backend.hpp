#pragma once

#include <string_view>
#include <utility>

namespace stagecraft {

namespace native_kernels {
struct step;
class runtime;
}  // namespace native_kernels
namespace cpu_kernels {
struct step;
class runtime;
}  // namespace cpu_kernels
namespace cuda_kernels {
struct step;
}

// A back end is a tag. Its kernel for a call is the overload `kernel_for(tag, call)`, which runs at load and
// returns a function of the call and the tag's `step`. A tag derives from the one that it falls back to.

/// The plain fp32 twins, one kernel to an operation. Include kernels/native/runtime.hpp to compile them.
struct native {
  using step = native_kernels::step;
  using runtime = native_kernels::runtime;
  static constexpr std::string_view name = "native";
  static constexpr bool fuses = false;
  static constexpr bool on_gpu = false;
};

/// The processor, with vector instructions chosen at load.
struct cpu {
  using step = cpu_kernels::step;
  using runtime = cpu_kernels::runtime;
  static constexpr std::string_view name = "cpu";
  static constexpr bool fuses = true;
  static constexpr bool on_gpu = false;
};

struct cuda {
  using step = cuda_kernels::step;
  /// A derived tag may name fewer, to compile faster, or others: any multiples of 16 up to 256.
  using head_sizes = std::integer_sequence<int, 32, 64, 80, 96, 112, 128, 256>;
  static constexpr std::string_view name = "cuda";
  static constexpr bool fuses = true;
  static constexpr bool on_gpu = true;
};

/// Plans as `cuda` does, but binds no kernel, so it needs neither nvcc nor a GPU.
struct dry_run {
  struct step {};
  static constexpr std::string_view name = "cuda";
  static constexpr bool fuses = true;
  static constexpr bool on_gpu = true;
};

template <class Call>
auto kernel_for(dry_run /*backend*/, const Call& /*call*/) {
  return [](const Call&, const dry_run::step&) {};
}

}  // namespace stagecraft
