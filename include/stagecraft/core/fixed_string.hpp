#pragma once

#include <cstddef>
#include <string_view>

namespace stagecraft {

/// A string that can be a template argument. `Size` counts the terminating zero.
template <std::size_t Size>
struct fixed_string {
  char text[Size] = {};

  constexpr fixed_string(const char (&literal)[Size]) : fixed_string(std::string_view(literal, Size - 1)) {}
  constexpr explicit fixed_string(std::string_view source) {
    for (std::size_t i = 0; i + 1 < Size; ++i) text[i] = source[i];
  }

  [[nodiscard]] constexpr std::string_view view() const { return {text, Size - 1}; }
};

}  // namespace stagecraft
