#pragma once

#include <cstddef>
#include <functional>
#include <type_traits>
#include <utility>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/dispatch/backend.hpp"

namespace stagecraft {

/// How the host reaches a back end's memory and clock. Each call waits for the kernels before it.
class device_link {
 public:
  device_link() = default;
  device_link(const device_link&) = delete;
  device_link& operator=(const device_link&) = delete;
  virtual ~device_link() = default;

  virtual void to_host(const tensor& source, int rows, float* target) = 0;
  virtual void from_host(const float* source, int rows, const tensor& target) = 0;
  virtual double seconds_of(const std::function<void()>& launch) = 0;
  /// Copies bytes between the host's memory and the back end's, either way.
  virtual void copy(void* target, const void* source, std::size_t bytes) = 0;
  /// A GPU's stream, for work that knows nothing of chained launches. It waits for nothing.
  virtual void* stream() { return nullptr; }
};

/// A back end's `step`, with its type erased.
struct any_step {
  const batch_view* batch = nullptr;
  const void* step = nullptr;  ///< Null for a twin inside another back end, which runs on one thread.
  device_link* link = nullptr;
};

/// A kernel with its call.
using bound_kernel = std::function<void(const any_step&)>;

template <class Kernel, class Call, class Step>
concept takes_step =
    requires(const Kernel& kernel, const Call& call, const Step& step) { kernel(call, step); };

/// `kernel` takes the call, and the back end's step or only its batch.
template <class Step, class Call, class Kernel>
bound_kernel bind_call(const Call& call, Kernel kernel) {
  return [call, kernel = std::move(kernel)](const any_step& on) {
    if constexpr (takes_step<Kernel, Call, Step>) {
      if constexpr (std::is_same_v<Step, native::step>) {
        if (on.step == nullptr) return static_cast<void>(kernel(call, Step{*on.batch}));
      }
      kernel(call, *static_cast<const Step*>(on.step));
    } else {
      kernel(call, *on.batch);
    }
  };
}

template <class Backend, class Call>
concept has_kernel = requires(const Call& call) { kernel_for(Backend{}, call); };

/// Binds one back end's kernel to a call of one type.
using binder = bound_kernel (*)(const void* call);

/// Null if there is no such kernel.
template <class Backend, class Call>
constexpr binder binder_for() {
  if constexpr (has_kernel<Backend, Call>) {
    return [](const void* erased) {
      const Call& call = *static_cast<const Call*>(erased);
      return bind_call<typename Backend::step>(call, kernel_for(Backend{}, call));
    };
  } else {
    return nullptr;
  }
}

}  // namespace stagecraft
