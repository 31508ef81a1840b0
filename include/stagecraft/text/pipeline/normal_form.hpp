#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

/// One of Unicode's four normalisation forms. It calls utf8proc's stages itself because `utf8proc_map`
/// takes quadratic time to order a long run of combining marks.
struct normal_form {
  bool compatibility = false;
  bool composed = true;

  std::string operator()(std::string_view text) const {
    std::string result;
    std::vector<std::int32_t> codes;
    while (!text.empty()) {
      const utf8::character next = utf8::first(text);
      // Neither composes with what precedes it, though utf8proc 2.8 drops U+11A7 after a Hangul syllable.
      if (next.code < 0x80 || next.code == 0x11A7) flush(codes, result);
      if (next.code < 0x80 && utf8::is_ascii(text.substr(0, 2))) {
        result += text.front();
      } else {
        decompose(next.code, codes);
      }
      text.remove_prefix(next.size);
    }
    flush(codes, result);
    return result;
  }

 private:
  static int combining_class(std::int32_t code) { return utf8proc_get_property(code)->combining_class; }

  void decompose(char32_t code, std::vector<std::int32_t>& codes) const {
    std::array<std::int32_t, 18> parts{};  // Unicode guarantees that none is longer.
    const auto options =
        static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0));
    const auto count = utf8proc_decompose_char(static_cast<std::int32_t>(code), parts.data(), parts.size(),
                                               options, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }

  void flush(std::vector<std::int32_t>& codes, std::string& result) const {
    if (codes.empty()) return;
    const auto is_starter = [](std::int32_t code) { return combining_class(code) == 0; };
    for (auto marks = codes.begin(); marks != codes.end();) {
      marks = std::find_if_not(marks, codes.end(), is_starter);
      const auto end = std::find_if(marks, codes.end(), is_starter);
      if (end - marks > 1) {
        std::stable_sort(marks, end, [](auto a, auto b) { return combining_class(a) < combining_class(b); });
      }
      marks = end;
    }
    if (composed) {
      const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
      const auto count = utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options);
      codes.resize(static_cast<std::size_t>(count));
    }
    for (const std::int32_t code : codes) utf8::append(result, static_cast<char32_t>(code));
    codes.clear();
  }
};

}  // namespace stagecraft::detail::tokenizing
