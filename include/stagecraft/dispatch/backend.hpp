#pragma once

#include <array>
#include <span>
#include <string_view>
#include <type_traits>
#include <typeindex>
#include <utility>

#include "stagecraft/core/formats.hpp"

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
// returns a function of the call and the tag's `step`. A tag derives from the one whose kernels it falls back
// to. If those have none, and it `falls_back_to_native`, the operation's twin runs on copies of its inputs.

struct backend_tag {
  static constexpr std::string_view vendor = "any";
  static constexpr bool on_gpu = false;
  static constexpr bool fuses = false;
  static constexpr bool falls_back_to_native = false;
  /// Operations or implementations that the registrar leaves out on this back end.
  static constexpr std::array<std::string_view, 0> unused_ops = {};
  /// Those that a GPU's kernels are compiled for. The host takes any.
  using formats = format_list<>;
};

/// The plain fp32 twins, one kernel to an operation. Include kernels/native/runtime.hpp to compile them.
struct native : backend_tag {
  using step = native_kernels::step;
  using runtime = native_kernels::runtime;
  static constexpr std::string_view name = "native";
  static constexpr bool falls_back_to_native = true;
};

/// The processor, with vector instructions chosen at load.
struct cpu : backend_tag {
  using step = cpu_kernels::step;
  using runtime = cpu_kernels::runtime;
  static constexpr std::string_view name = "cpu";
  static constexpr bool fuses = true;
  static constexpr bool falls_back_to_native = true;
};

struct cuda : backend_tag {
  using step = cuda_kernels::step;
  /// A derived tag may name fewer, to compile faster, or others: any multiples of 16 up to 256.
  using head_sizes = std::integer_sequence<int, 32, 64, 80, 96, 112, 128, 256>;
  static constexpr std::string_view name = "cuda";
  static constexpr std::string_view vendor = "nvidia";
  static constexpr bool on_gpu = true;
  static constexpr bool fuses = true;
  static constexpr bool falls_back_to_native = true;
  using formats = format_list<packed_format, fp8_format, int8_format, int4_format>;
  /// The element types that it compiles kernels for.
  static constexpr bool has_bf16 = true;
  static constexpr bool has_f16 = true;
  static constexpr bool has_fp8_cache = true;  ///< For the head sizes that are multiples of 64.
};

/// Plans as `cuda` does, but binds no kernel, so it needs neither nvcc nor a GPU.
struct dry_run : backend_tag {
  struct step {};
  using formats = cuda::formats;
  static constexpr std::string_view name = cuda::name;
  static constexpr std::string_view vendor = cuda::vendor;
  static constexpr bool on_gpu = true;
  static constexpr bool fuses = true;
  static constexpr bool falls_back_to_native = true;
};

/// A call that `cuda` has no kernel for says so with a `static constexpr bool host_only = true`.
template <class Call>
  requires(!requires { requires Call::host_only; })
auto kernel_for(dry_run /*backend*/, const Call& /*call*/) {
  return [](const Call&, const dry_run::step&) {};
}

/// Equal for the tags whose kernels can stand in for one another.
template <class Backend>
std::type_index step_of() {
  return typeid(std::type_identity<typename Backend::step>);
}

/// A tag as a value.
struct backend_facts {
  std::string_view name;
  std::string_view vendor;
  std::type_index step;
  bool falls_back_to_native;
  std::span<const std::string_view> unused_ops;
  std::span<const weight_format* const> formats;
  bool is_stock_gpu = false;  ///< It is the library's own `cuda`, not a tag derived from that.

  template <class Backend>
  static backend_facts of() {
    return {Backend::name,
            Backend::vendor,
            step_of<Backend>(),
            Backend::falls_back_to_native,
            Backend::unused_ops,
            Backend::formats::all,
            std::is_same_v<Backend, cuda> || std::is_same_v<Backend, dry_run>};
  }
};

}  // namespace stagecraft
