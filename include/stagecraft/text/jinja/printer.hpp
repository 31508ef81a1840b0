#pragma once

#include <utf8proc.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/collections.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

/// The layout options of Python's `json.dumps`. The defaults are also those of `repr`.
struct print_style {
  bool as_json = false;
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<letters> indent = {};
  letters item_separator = to_letters(", ");
  letters key_separator = to_letters(": ");
};

/// Appends values as Python's `repr` or `json.dumps` writes them.
class printer {
 public:
  printer(letters& output, const print_style& style, budget& work)
      : output_(&output), style_(&style), work_(&work) {}

  void print(const value& subject, std::size_t depth = 0) {
    work_->spend_steps(1);
    const bool json = style_->as_json;
    switch (subject.kind()) {
      case type::none:
        return put(json ? "null" : "None");
      case type::boolean:
        if (subject.is_true()) return put(json ? "true" : "True");
        return put(json ? "false" : "False");
      case type::integer:
        return put(fmt::format("{}", subject.as_integer()));
      case type::real:
        return print_real(subject.as_real());
      case type::string:
        return print_string(subject.as_string());
      case type::list:
        return print_items(subject, "[", "]", depth);
      case type::tuple:
        if (json) return print_items(subject, "[", "]", depth);
        return print_items(subject, "(", subject.size() == 1 ? ",)" : ")", depth);
      case type::mapping:
        return print_items(subject, "{", "}", depth);
      default:
        subject.refuse_as("something printable");
    }
  }

 private:
  void put(std::string_view text) { append(*output_, to_letters(text), *work_); }

  void print_real(double number) {
    require(std::isfinite(number), "printing {} is not supported", number);
    const std::string digits = fmt::format("{}", number);
    put(digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits);
  }

  void break_line(std::size_t depth) {
    if (!style_->indent) return;
    put("\n");
    for (std::size_t level = 0; level < depth; ++level) append(*output_, *style_->indent, *work_);
  }

  void print_items(const value& subject, std::string_view open, std::string_view close, std::size_t depth) {
    const auto order = sorted_order(style_->sort_keys ? subject.keys() : values(), *work_);
    put(open);
    for (std::size_t i = 0; i < subject.size(); ++i) {
      const std::size_t at = order.empty() ? i : order[i];
      if (i != 0) append(*output_, style_->item_separator, *work_);
      break_line(depth + 1);
      if (subject.is(type::mapping)) {
        const bool needs_quotes = style_->as_json && !subject.keys()[at].is(type::string);
        put(needs_quotes ? "\"" : "");
        print(subject.keys()[at]);
        put(needs_quotes ? "\"" : "");
        append(*output_, style_->key_separator, *work_);
      }
      print(subject.items()[at], depth + 1);
    }
    if (subject.size() != 0) break_line(depth);
    put(close);
  }

  void print_string(letter_span text) {
    const auto has = [&](std::string_view mark) {
      return position_of(to_letters(mark), text, *work_) != not_found;
    };
    const std::string_view quote = style_->as_json || (has("'") && !has("\"")) ? "\"" : "'";
    put(quote);
    for (const letter& each : text) {
      const std::string escaped = escape(each.code, quote.front());
      if (escaped.empty()) {
        append(*output_, {&each, 1}, *work_);
      } else {
        append(*output_, to_letters(escaped, each.from_caller != 0), *work_);
      }
    }
    put(quote);
  }

  /// Empty for a character that stands for itself.
  std::string escape(std::uint32_t code, char quote) const {
    if (code == '\\' || code == static_cast<std::uint32_t>(quote)) return {'\\', static_cast<char>(code)};
    if (code >= 0x20 && code < 0x7F) return "";
    if (code == '\n') return "\\n";
    if (code == '\r') return "\\r";
    if (code == '\t') return "\\t";
    return style_->as_json ? json_escape(code) : python_escape(code);
  }

  std::string json_escape(std::uint32_t code) const {
    if (code == '\b') return "\\b";
    if (code == '\f') return "\\f";
    if (code >= 0x20 && !style_->ensure_ascii) return "";
    if (code < 0x10000) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0U + (code >> 10U), 0xDC00U + (code & 0x3FFU));
  }

  static std::string python_escape(std::uint32_t code) {
    // The categories between these two are the letters, marks, numbers, punctuation and symbols.
    const auto category = utf8proc_category(static_cast<std::int32_t>(code));
    if (category > UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS) return "";
    if (code < 0x100) return fmt::format("\\x{:02x}", code);
    return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
  }

  letters* output_;
  const print_style* style_;
  budget* work_;
};

/// Appends what `{{ subject }}` writes.
inline void append_text(letters& output, const value& subject, budget& work) {
  if (subject.is(type::string)) return append(output, subject.as_string(), work);
  if (!subject.is(type::undefined)) printer(output, {}, work).print(subject);
}

inline value string_of(const value& subject, budget& work) {
  if (subject.is(type::string)) return subject;
  letters text;
  append_text(text, subject, work);
  return value::string(std::move(text));
}

}  // namespace stagecraft::detail::jinja
