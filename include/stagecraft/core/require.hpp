#pragma once

// Under nvcc, fmt 9 turns constexpr off while its C++20 code still needs it. Include fmt through this header.
#if defined(__NVCC__) && !defined(FMT_USE_CONSTEXPR)
#define FMT_USE_CONSTEXPR 1
#endif

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "stagecraft/core/error.hpp"

namespace stagecraft {

/// Throws an `error` with a formatted message.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw error(fmt::format(message, std::forward<Args>(args)...));
}

/// Throws an `error` unless `condition` holds. The message is formatted only on failure.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(message, std::forward<Args>(args)...);
}

}  // namespace stagecraft
