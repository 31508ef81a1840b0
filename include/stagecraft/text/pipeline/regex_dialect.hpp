#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "stagecraft/core/require.hpp"

namespace stagecraft::detail::tokenizing {

/// Rewrites a pattern of `tokenizer.json`, which is in Oniguruma's Ruby syntax, for PCRE2. Syntax that both
/// accept but read differently is translated or refused.
class regex_dialect {
 public:
  [[gnu::cold]] static std::string to_pcre2(std::string_view pattern) {
    regex_dialect reader(pattern);
    while (!reader.rest_.empty()) reader.translate_next();
    return reader.result_;
  }

 private:
  explicit regex_dialect(std::string_view pattern) : pattern_(pattern), rest_(pattern) {}

  [[noreturn]] void refuse(std::size_t size) const {
    fail(R"("{}" in the pattern "{}" is not supported)", rest_.substr(0, size), pattern_);
  }

  void copy(std::size_t size) {
    result_ += rest_.substr(0, size);
    rest_ = size < rest_.size() ? rest_.substr(size) : "";
  }

  void translate_next() {
    if (rest_.starts_with('\\') && rest_.size() > 1) return translate_escape();
    if (class_depth_ > 0) {
      if (rest_.starts_with("&&")) refuse(2);
      if (rest_.starts_with('[') || (rest_.starts_with(']') && class_depth_ > 1)) return drop_inner_bracket();
      if (rest_.starts_with(']')) class_depth_ = 0;
    } else {
      if (rest_.starts_with("{,") || rest_.starts_with("}+") || rest_.starts_with("(*")) refuse(2);
      if (rest_.starts_with("(?") && !is_plain_group()) refuse(3);
      if (rest_.starts_with('[')) class_depth_ = 1;
    }
    copy(1);
  }

  /// A class inside a class, as BLOOM has, adds its members, unless they would then be read differently.
  void drop_inner_bracket() {
    const bool opens = rest_.starts_with('[');
    if (result_.ends_with('-') || rest_.find_first_of(opens ? "^:]-" : "-", 1) == 1) refuse(2);
    class_depth_ += opens ? 1 : -1;
    rest_.remove_prefix(1);
  }

  bool is_plain_group() const { return rest_.starts_with("(?i:") || rest_.find_first_of(":=!<>", 2) == 2; }

  void translate_escape() {
    const char letter = rest_[1];
    if (letter == 's' || letter == 'S') {
      // PCRE2's own \s also takes U+180E, which is not White_Space.
      const std::string_view members =
          letter == 's'
              ? R"(\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000})"
              : R"(\x00-\x08\x0E-\x1F!-\x{84}\x{86}-\x{9F}\x{A1}-\x{167F}\x{1681}-\x{1FFF})"
                R"(\x{200B}-\x{2027}\x{202A}-\x{202E}\x{2030}-\x{205E}\x{2060}-\x{2FFF})"
                R"(\x{3001}-\x{10FFFF})";
      result_ += class_depth_ > 0 ? std::string(members) : fmt::format("[{}]", members);
      rest_.remove_prefix(2);
    } else if (letter == 'p' || letter == 'P') {
      // Only general categories: a script's name takes in its extensions in PCRE2.
      const std::size_t close = rest_.find('}');
      if (close != 4 && close != 5) refuse(close == std::string_view::npos ? close : close + 1);
      copy(close + 1);
    } else {
      constexpr std::string_view same_in_both = R"(AzdDfnrt !"#$%&'()*+,-./:;<=>?@[\]^_`{|}~)";
      if (same_in_both.find(letter) == std::string_view::npos) refuse(2);
      copy(2);
    }
  }

  std::string_view pattern_;
  std::string_view rest_;
  std::string result_;
  int class_depth_ = 0;
};

}  // namespace stagecraft::detail::tokenizing
