#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::jinja {

/// A character that remembers, through every operation, whether the caller or the template supplied it.
/// That is how a special token's spelling in a message is told from the template's own markers.
struct letter {
  char32_t code : 31 = 0;
  char32_t from_caller : 1 = 0;

  friend bool operator==(letter a, letter b) { return a.code == b.code; }
};

using letters = std::vector<letter>;
using letter_span = std::span<const letter>;

/// `text` must be valid UTF-8.
inline letters to_letters(std::string_view text, bool from_caller = false) {
  letters result;
  while (!text.empty()) {
    const utf8::character next = utf8::first(text);
    result.push_back({.code = next.code & 0x1FFFFFU, .from_caller = from_caller});
    text.remove_prefix(next.size);
  }
  return result;
}

inline std::string to_utf8(letter_span text) {
  std::string result;
  for (const letter each : text) utf8::append(result, each.code);
  return result;
}

/// Python's idea of white space, which adds four separators to Unicode's.
constexpr bool is_blank(char32_t code) { return utf8::is_space(code) || (code >= 0x1C && code <= 0x1F); }

inline void append(letters& text, letter_span more, budget& work) {
  require(text.size() + more.size() <= max_string_length,
          "the template makes a string of more than {} characters", max_string_length);
  work.spend_characters(more.size());
  text.insert(text.end(), more.begin(), more.end());
}

inline bool starts_with(letter_span text, letter_span prefix, budget& work) {
  const auto agreed = std::mismatch(prefix.begin(), prefix.end(), text.begin(), text.end()).first;
  work.spend_characters(static_cast<std::size_t>(agreed - prefix.begin()) + 1);
  return agreed == prefix.end();
}

inline constexpr std::size_t not_found = std::string_view::npos;

inline std::size_t position_of(letter_span wanted, letter_span text, budget& work) {
  for (std::size_t at = 0; at + wanted.size() <= text.size(); ++at) {
    if (starts_with(text.subspan(at), wanted, work)) return at;
  }
  return not_found;
}

}  // namespace stagecraft::detail::jinja
