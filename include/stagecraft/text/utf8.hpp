#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "stagecraft/core/require.hpp"

namespace stagecraft::detail::utf8 {

enum class status : std::uint8_t { whole, cut, invalid };

/// A character, or the longest start of one that the bytes allow. Unicode replaces each such start, or
/// lone stray byte, with one U+FFFD.
struct character {
  char32_t code = 0;  ///< Meaningful only when whole.
  std::size_t size = 1;
  status state = status::whole;
};

constexpr bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

/// `bytes` must not be empty.
constexpr character first(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0x80) return {.code = lead};
  if (lead < 0xC2 || lead > 0xF4) return {.state = status::invalid};

  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  unsigned low = 0x80;
  unsigned high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xF4) high = 0x8F;

  const std::size_t size = 2U + (lead >= 0xE0 ? 1U : 0U) + (lead >= 0xF0 ? 1U : 0U);
  char32_t code = lead & (0x7FU >> size);
  for (std::size_t at = 1; at < size; ++at) {
    if (at == bytes.size()) return {.size = at, .state = status::cut};
    const auto byte = static_cast<unsigned char>(bytes[at]);
    if (byte < low || byte > high) return {.size = at, .state = status::invalid};
    code = (code << 6U) | (byte & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  return {.code = code, .size = size};
}

/// `text` must be valid and not empty.
constexpr character last(std::string_view text) {
  std::size_t at = text.size() - 1;
  while (at > 0 && is_continuation(text[at])) --at;
  return first(text.substr(at));
}

inline void append(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  unsigned trailing = 1U + (code >= 0x800 ? 1U : 0U) + (code >= 0x10000 ? 1U : 0U);
  text += static_cast<char>((0xFF80U >> trailing) | (code >> (6 * trailing)));
  while (trailing-- > 0) text += static_cast<char>(0x80U | ((code >> (6 * trailing)) & 0x3FU));
}

inline bool is_ascii(std::string_view bytes) {
  return std::ranges::all_of(bytes, [](char byte) { return static_cast<unsigned char>(byte) < 0x80; });
}

/// `what` names the bytes in the error.
inline void require_valid(std::string_view bytes, std::string_view what) {
  for (std::size_t at = 0; at < bytes.size();) {
    const character next = first(bytes.substr(at));
    require(next.state == status::whole, "{} is not valid UTF-8 at byte offset {} (0x{:02X})", what, at,
            static_cast<unsigned char>(bytes[at]));
    at += next.size;
  }
}

/// Removes the bytes and returns them as valid UTF-8. With `more_may_follow`, a character cut short at the
/// end stays in `bytes`. With `mark_each_byte`, the start of a character gets a U+FFFD for each of its bytes.
inline std::string take_repaired(std::string& bytes, bool more_may_follow, bool mark_each_byte) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const character next = first(rest);
    if (next.state == status::cut && more_may_follow) break;
    text += next.state == status::whole ? rest.substr(0, next.size) : "\xEF\xBF\xBD";
    rest.remove_prefix(next.state != status::whole && mark_each_byte ? 1 : next.size);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

/// Unicode's White_Space property.
constexpr bool is_space(char32_t code) {
  return (code >= 0x09 && code <= 0x0D) || code == 0x20 || code == 0x85 || code == 0xA0 || code == 0x1680 ||
         (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 || code == 0x202F ||
         code == 0x205F || code == 0x3000;
}

/// Drops characters from the front of valid `text` while `drop(code)` holds.
template <class Predicate>
std::string_view trim_front(std::string_view text, Predicate drop) {
  while (!text.empty() && drop(first(text).code)) text.remove_prefix(first(text).size);
  return text;
}

/// Drops characters from the back of valid `text` while `drop(code)` holds.
template <class Predicate>
std::string_view trim_back(std::string_view text, Predicate drop) {
  while (!text.empty() && drop(last(text).code)) text.remove_suffix(last(text).size);
  return text;
}

}  // namespace stagecraft::detail::utf8
