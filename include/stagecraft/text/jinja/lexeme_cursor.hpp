#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/lexer.hpp"

namespace stagecraft::detail::jinja {

/// A parser's place in a template. A "word" is a name or a symbol.
class lexeme_cursor {
 public:
  explicit lexeme_cursor(std::string_view source) : lexemes_(lexer::scan(source)) {}

  const lexeme& peek(std::size_t ahead = 0) const {
    return lexemes_[std::min(at_ + ahead, lexemes_.size() - 1)];
  }

  bool sees(lexeme::category kind) const { return peek().kind == kind; }

  bool sees(std::string_view word, std::size_t ahead = 0) const {
    const lexeme& next = peek(ahead);
    return (next.kind == lexeme::category::name || next.kind == lexeme::category::symbol) &&
           next.spelling == word;
  }

  bool sees_any(std::initializer_list<std::string_view> words, std::size_t ahead = 0) const {
    return std::any_of(words.begin(), words.end(), [&](std::string_view word) { return sees(word, ahead); });
  }

  const std::string& take() {
    const lexeme& taken = peek();
    ++at_;
    return taken.spelling;
  }

  bool accept(std::string_view word) {
    if (!sees(word)) return false;
    ++at_;
    return true;
  }

  void expect(std::string_view word) {
    if (!accept(word)) refuse(fmt::format("\"{}\"", word));
  }

  const std::string& expect_name() {
    if (!sees(lexeme::category::name)) refuse("a name");
    return take();
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    require(!sees(lexeme::category::end), "expected {}, but the template ends", expected);
    fail("expected {}; \"{:.40}\" is not supported here", expected, peek().spelling);
  }

 private:
  std::vector<lexeme> lexemes_;
  std::size_t at_ = 0;
};

}  // namespace stagecraft::detail::jinja
