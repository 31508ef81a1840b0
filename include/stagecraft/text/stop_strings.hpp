#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/text/utf8.hpp"

namespace stagecraft {

/// Passes text on until it holds a stop string, and holds back any end that may be the start of one.
class stop_strings {
 public:
  stop_strings(std::vector<std::string> stops, bool include) : stops_(std::move(stops)), include_(include) {
    for (const std::string& stop : stops_) detail::utf8::require_valid(stop, "a stop string");
  }

  /// Appends to `text` what is now certain. True if `piece` completes a stop string, and `may_stop`.
  bool push(std::string_view piece, bool may_stop, std::string& text) {
    const std::size_t old_size = held_.size();
    held_ += piece;
    std::pair<std::size_t, std::size_t> first{std::string::npos, 0};  // Its start and its length.
    for (const std::string& stop : stops_) {
      const std::size_t start = held_.find(stop, old_size - std::min(old_size, stop.size() - 1));
      if (may_stop && start != std::string::npos) first = std::min(first, {start, stop.size()});
    }
    if (first.second > 0) {
      text.append(std::exchange(held_, {}), 0, first.first + (include_ ? first.second : 0));
      return true;
    }
    std::size_t certain = 0;
    while (certain < held_.size() && !starts_a_stop(std::string_view(held_).substr(certain))) ++certain;
    text.append(held_, 0, certain);
    held_.erase(0, certain);
    return false;
  }

  void finish(std::string& text) { text += std::exchange(held_, {}); }

 private:
  [[nodiscard]] bool starts_a_stop(std::string_view end) const {
    return std::ranges::any_of(
        stops_, [&](const std::string& stop) { return stop.size() > end.size() && stop.starts_with(end); });
  }

  std::vector<std::string> stops_;
  bool include_;
  std::string held_;
};

}  // namespace stagecraft
