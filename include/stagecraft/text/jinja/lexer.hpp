#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::jinja {

struct lexeme {
  /// Symbols include the delimiters "{{", "}}", "{%" and "%}".
  enum class category : std::uint8_t { text, symbol, name, string, number, end };
  category kind;
  std::string spelling;  ///< For a string, its value.
  std::size_t line;
};

/// Cuts a template into lexemes, with `trim_blocks` and `lstrip_blocks` on, as transformers has them.
class lexer {
 public:
  /// The last lexeme is of the category `end`.
  static std::vector<lexeme> scan(std::string_view source) {
    require(source.size() <= max_source_bytes, "the template has {} bytes; the limit is {}", source.size(),
            max_source_bytes);
    utf8::require_valid(source, "the template");
    const std::string text = with_plain_newlines(source);
    lexer reader(text);
    while (!reader.rest_.empty()) reader.scan_text_and_tag();
    reader.emit(category::end, "");
    return std::move(reader.lexemes_);
  }

 private:
  using category = lexeme::category;
  static constexpr std::size_t npos = std::string_view::npos;

  explicit lexer(std::string_view text) : rest_(text) {}

  /// Jinja also drops one newline at the very end.
  static std::string with_plain_newlines(std::string_view source) {
    std::string text;
    for (std::size_t at = 0; at < source.size(); ++at) {
      if (!source.substr(at).starts_with("\r\n")) text += source[at] == '\r' ? '\n' : source[at];
    }
    if (text.ends_with('\n')) text.pop_back();
    return text;
  }

  void emit(category kind, std::string_view spelling) {
    lexemes_.push_back({.kind = kind, .spelling = std::string(spelling), .line = line_});
  }

  std::string_view take(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<std::size_t>(std::count(taken.begin(), taken.end(), '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    return taken;
  }

  bool accept(std::string_view wanted) { return rest_.starts_with(wanted) && !take(wanted.size()).empty(); }

  void skip_blanks() { take(rest_.size() - utf8::trim_front(rest_, is_blank).size()); }

  void scan_text_and_tag() {
    std::size_t open = rest_.find('{');
    while (open != npos && rest_.substr(open + 1, 1).find_first_of("{%#") == npos)
      open = rest_.find('{', open + 1);
    const bool starts_line = at_line_start_;
    std::string_view text = take(open);
    if (open == npos) return emit(category::text, text);

    const std::string_view opener = take(2);
    if (accept("-")) {
      text = utf8::trim_back(text, is_blank);
    } else if (!accept("+") && opener != "{{") {
      const auto bare = utf8::trim_back(text, [](char32_t code) { return code != '\n' && is_blank(code); });
      if (bare.empty() ? starts_line : bare.ends_with('\n')) text = bare;
    }
    if (!text.empty()) emit(category::text, text);
    if (opener == "{#") return skip_comment();
    emit(category::symbol, opener);
    scan_tag(opener == "{{" ? "}}" : "%}");
  }

  void skip_comment() {
    const std::size_t close = rest_.find("#}");
    require(close != npos, "line {}: a comment is not closed", line_);
    take(close > 0 && (rest_[close - 1] == '-' || rest_[close - 1] == '+') ? close - 1 : close);
    accept_closer("#}");
  }

  /// Also takes the white space that the closer removes.
  bool accept_closer(std::string_view closer) {
    if (accept(closer)) {
      if (closer != "}}") accept("\n");
      return true;
    }
    const bool strips = rest_.starts_with('-');
    if ((!strips && (!rest_.starts_with('+') || closer == "}}")) || rest_.substr(1, 2) != closer)
      return false;
    take(3);
    if (strips) skip_blanks();
    return true;
  }

  void scan_tag(std::string_view closer) {
    const std::size_t first_line = line_;
    int open_braces = 0;
    for (skip_blanks(); open_braces > 0 || !accept_closer(closer); skip_blanks()) {
      require(!rest_.empty(), "line {}: \"{}\" is missing", first_line, closer);
      open_braces += static_cast<int>(rest_.starts_with('{')) - static_cast<int>(rest_.starts_with('}'));
      scan_word();
    }
    emit(category::symbol, closer);
  }

  void scan_word() {
    const char first = rest_.front();
    if (first == '"' || first == '\'') return scan_string();
    if (digits_end(0) > 0) return scan_number();
    const std::size_t name_size =
        rest_.find_first_not_of("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789");
    if (name_size > 0) return emit(category::name, take(name_size));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (accept(pair)) return emit(category::symbol, pair);
    }
    emit(category::symbol, take(utf8::first(rest_).size));
  }

  std::size_t digits_end(std::size_t from) const {
    return std::min(rest_.find_first_not_of("0123456789", from), rest_.size());
  }

  void scan_number() {
    std::size_t end = digits_end(0);
    const auto extend_past = [&](std::string_view mark) {
      const std::size_t digits = end + mark.size();
      if (rest_.substr(end).starts_with(mark) && digits_end(digits) > digits) end = digits_end(digits);
    };
    if (lexemes_.back().kind != category::symbol || lexemes_.back().spelling != ".") {  // As in `rows.0.1`.
      for (const std::string_view mark : {".", "e", "e-", "e+"}) extend_past(mark);
    }
    emit(category::number, take(end));
  }

  void scan_string() {
    const std::size_t first_line = line_;
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      require(!rest_.empty(), "line {}: a string is not closed", first_line);
      if (accept("\\") && !rest_.empty()) {
        scan_escape(text);
      } else {
        text += take(1);
      }
    }
    emit(category::string, text);
  }

  void scan_escape(std::string& text) {
    constexpr std::string_view simple = "abfnrtv\\'\"";
    constexpr std::string_view meanings = "\a\b\f\n\r\t\v\\'\"";
    const char mark = rest_.front();
    if (const std::size_t at = simple.find(mark); at != npos) {
      take(1);
      text += meanings[at];
    } else if (const std::size_t width = std::string_view("xuU").find(mark); width != npos) {
      take(1);
      append_code(text, std::size_t{2} << width, 16);
    } else if (mark >= '0' && mark <= '7') {
      append_code(text, std::min<std::size_t>(rest_.substr(0, 3).find_first_not_of("01234567"), 3), 8);
    } else if (!accept("\n")) {
      require(mark != 'N' && utf8::is_ascii({&mark, 1}), R"(line {}: the escape "\{}" is not supported)",
              line_, rest_.substr(0, utf8::first(rest_).size));
      text += '\\';
    }
  }

  void append_code(std::string& text, std::size_t size, int base) {
    const std::string_view digits = take(size);
    std::uint32_t code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, base).ptr;
    require(std::cmp_equal(end - digits.data(), size) && code < 0x110000 && (code < 0xD800 || code > 0xDFFF),
            "line {}: an escape in a string names no character", line_);
    utf8::append(text, code);
  }

  std::string_view rest_;
  std::vector<lexeme> lexemes_;
  std::size_t line_ = 1;
  bool at_line_start_ = true;
};

}  // namespace stagecraft::detail::jinja
