#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

/// Byte-level vocabularies spell each byte as a visible character: Latin-1's own where it has one, and
/// otherwise the next from U+0100 up.
struct byte_alphabet {
  std::array<char32_t, 256> letter_of_byte{};
  std::array<std::int16_t, 256 + 68> byte_of_letter{};  ///< -1 outside the alphabet.

  constexpr byte_alphabet() {
    byte_of_letter.fill(-1);
    char32_t stand_in = 0x100;
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      letter_of_byte[byte] = visible ? byte : stand_in++;
      byte_of_letter[letter_of_byte[byte]] = static_cast<std::int16_t>(byte);
    }
  }
};

inline constexpr byte_alphabet alphabet;

inline std::string spelling_of(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes)
    utf8::append(spelling, alphabet.letter_of_byte[static_cast<unsigned char>(byte)]);
  return spelling;
}

/// A spelling with a character outside the alphabet, as added tokens may have, stands for itself.
inline void append_spelled_bytes(std::string& bytes, std::string_view spelling) {
  const std::size_t start = bytes.size();
  for (std::size_t at = 0; at < spelling.size();) {
    const utf8::character letter = utf8::first(spelling.substr(at));
    if (letter.code >= alphabet.byte_of_letter.size() || alphabet.byte_of_letter[letter.code] < 0) {
      bytes.resize(start);
      bytes += spelling;
      return;
    }
    bytes += static_cast<char>(alphabet.byte_of_letter[letter.code]);
    at += letter.size;
  }
}

}  // namespace stagecraft::detail::tokenizing
