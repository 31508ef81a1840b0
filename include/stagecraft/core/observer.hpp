#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace stagecraft {

/// How far one piece of work, such as the download of a file, has come.
struct progress {
  std::string_view label;
  std::uint64_t done_bytes = 0;
  std::uint64_t total_bytes = 0;  ///< 0 when unknown.
};

/// Receives what the library would otherwise print. Either callback may be empty; both are called on the
/// thread that called the library.
struct observer {
  std::function<void(std::string_view)> on_warning = {};
  std::function<void(const progress&)> on_progress = {};

  void warn(std::string_view message) const {
    if (on_warning) on_warning(message);
  }
  void report(const progress& state) const {
    if (on_progress) on_progress(state);
  }
};

}  // namespace stagecraft
