#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

namespace stagecraft::detail {

constexpr bool is_word_character(char character) {
  return (character >= 'a' && character <= 'z') || (character >= 'A' && character <= 'Z') ||
         (character >= '0' && character <= '9') || character == '_';
}

/// Up to 96 word characters, with dots and hyphens allowed between them. Safe as one part of a path or a URL.
constexpr bool is_plain_name(std::string_view name) {
  return !name.empty() && name.size() <= 96 && is_word_character(name.front()) &&
         is_word_character(name.back()) && std::all_of(name.begin(), name.end(), [](char character) {
           return is_word_character(character) || character == '.' || character == '-';
         });
}

/// NAME or OWNER/NAME, by the Hub's rules. The cache spells the slash "--", so no name may hold that.
constexpr bool is_hub_name(std::string_view name) {
  constexpr auto none = std::string_view::npos;
  if (name.find("--") != none || name.find("..") != none || name.ends_with(".git")) return false;
  const std::size_t slash = name.find('/');
  return is_plain_name(name.substr(0, slash)) && (slash == none || is_plain_name(name.substr(slash + 1)));
}

constexpr bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

constexpr bool is_commit_hash(std::string_view text) { return is_hex(text, 40); }

}  // namespace stagecraft::detail
