#pragma once

// Under nvcc, fmt 9 turns constexpr off while its C++20 code still needs it. Include fmt through this header.
#if defined(__NVCC__) && !defined(FMT_USE_CONSTEXPR)
#define FMT_USE_CONSTEXPR 1
#endif

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdint>
#include <string_view>
#include <utility>

#include "stagecraft/core/error.hpp"

namespace stagecraft {

namespace detail {

// Out of line, so that the many checks stay small and quick to compile.
[[noreturn, gnu::cold, gnu::noinline]] inline void throw_formatted(fmt::string_view message,
                                                                   fmt::format_args args) {
  throw error(fmt::vformat(message, args));
}

}  // namespace detail

/// Throws an `error` with a formatted message.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  detail::throw_formatted(message, fmt::make_format_args(args...));
}

/// Throws an `error` unless `condition` holds. The message is formatted only on failure.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(message, std::forward<Args>(args)...);
}

inline void require_between(std::string_view name, std::int64_t value, std::int64_t least,
                            std::int64_t most) {
  require(value >= least && value <= most, "{} is {}; it must be from {} to {}", name, value, least, most);
}

}  // namespace stagecraft
