#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

// Helpers for the ASCII text of HTTP headers and environment variables. None depends on the locale.
namespace stagecraft::detail {

inline std::string_view trimmed(std::string_view text, std::string_view padding = " \t\r\n") {
  text.remove_prefix(std::min(text.find_first_not_of(padding), text.size()));
  return text.substr(0, text.find_last_not_of(padding) + 1);
}

inline std::string lowercased(std::string_view text) {
  std::string result(text);
  for (char& character : result) {
    if (character >= 'A' && character <= 'Z') character = static_cast<char>(character - 'A' + 'a');
  }
  return result;
}

/// Empty unless all of `text` is a decimal number.
inline std::optional<std::uint64_t> parse_count(const std::string& text) {
  std::uint64_t count = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, problem] = std::from_chars(text.data(), end, count);
  if (problem != std::errc() || stop != end) return {};
  return count;
}

}  // namespace stagecraft::detail
