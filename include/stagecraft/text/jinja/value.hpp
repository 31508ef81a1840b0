#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"

namespace stagecraft::detail::jinja {

/// The Python types that a template can tell apart. A view is a range or a mapping's keys, values or items;
/// a generator is what `select`, `map` and the like return.
enum class type : std::uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  view,
  generator,
  mapping,
  name_space,
  macro,
  function
};

constexpr std::string_view type_name(type kind) {
  constexpr std::array names = {"undefined", "none",      "boolean", "integer", "float",
                                "string",    "list",      "tuple",   "view",    "generator",
                                "mapping",   "namespace", "macro",   "function"};
  return names[static_cast<std::size_t>(kind)];
}

/// Immutable, and cheap to copy.
class value {
 public:
  value() = default;

  static value none() { return {type::none, 0}; }
  static value boolean(bool truth) { return {type::boolean, truth ? 1 : 0}; }
  static value integer(std::int64_t number) { return {type::integer, number}; }
  static value count(std::size_t number) { return integer(static_cast<std::int64_t>(number)); }

  static value real(double number) {
    value result(type::real, 0);
    result.real_ = number;
    return result;
  }

  static value string(letters text) { return {type::string, {.text = std::move(text)}}; }
  static value string(letter_span text) { return string(letters(text.begin(), text.end())); }
  static value string(std::string_view text) { return string(to_letters(text)); }

  /// Something undefined, or a built-in function, known by its name.
  static value named(type kind, std::string_view name) { return {kind, {.text = to_letters(name)}}; }

  /// A namespace or macro, by its place in the interpreter's tables.
  static value handle(type kind, std::size_t index) { return {kind, static_cast<std::int64_t>(index)}; }

  static value sequence(type kind, std::vector<value> items) { return {kind, {.items = std::move(items)}}; }

  static value mapping(std::vector<value> keys, std::vector<value> items) {
    return {type::mapping, {.keys = std::move(keys), .items = std::move(items)}};
  }

  type kind() const { return kind_; }
  bool is(type wanted) const { return kind_ == wanted; }
  bool is_absent() const { return is(type::undefined) || is(type::none); }
  bool is_integral() const { return is(type::boolean) || is(type::integer); }
  bool is_number() const { return is_integral() || is(type::real); }
  bool is_sequence() const { return kind_ >= type::list && kind_ <= type::generator; }

  std::int64_t as_integer() const {
    if (!is_integral()) refuse_as("an integer");
    return integer_;
  }

  double as_real() const {
    if (!is_number()) refuse_as("a number");
    return is(type::real) ? real_ : static_cast<double>(integer_);
  }

  letter_span as_string() const {
    if (!is(type::string)) refuse_as("a string");
    return contents_->text;
  }

  std::size_t index() const { return static_cast<std::size_t>(integer_); }
  std::string name() const { return to_utf8(held().text); }

  /// A sequence's items or a mapping's values; otherwise empty.
  const std::vector<value>& items() const { return held().items; }
  const std::vector<value>& keys() const { return held().keys; }

  /// Characters or items; 0 for a type that has neither.
  std::size_t size() const { return is(type::string) ? held().text.size() : held().items.size(); }

  bool is_true() const {
    if (is_number()) return as_real() != 0;
    return kind_ == type::generator || kind_ > type::mapping || size() != 0;
  }

  [[noreturn]] void refuse_as(std::string_view expected) const {
    require(!is(type::undefined) || name().empty(), "expected {}, but \"{}\" is undefined", expected, name());
    fail("expected {}, got {}", expected, type_name(kind_));
  }

 private:
  struct contents {
    letters text = {};
    std::vector<value> keys = {};
    std::vector<value> items = {};
    std::size_t depth = 0;  // Bounds the recursion of printing, comparing and destroying.
  };

  value(type kind, std::int64_t number) : kind_(kind), integer_(number) {}

  value(type kind, contents parts) : kind_(kind) {
    for (const auto* group : {&parts.keys, &parts.items}) {
      for (const value& inner : *group) parts.depth = std::max(parts.depth, inner.held().depth + 1);
    }
    require(parts.depth <= max_nesting, "a value nests more than {} deep", max_nesting);
    contents_ = std::make_shared<const contents>(std::move(parts));
  }

  const contents& held() const {
    static const contents nothing;
    return contents_ ? *contents_ : nothing;
  }

  type kind_ = type::undefined;
  std::int64_t integer_ = 0;
  double real_ = 0;
  std::shared_ptr<const contents> contents_;
};

using values = std::vector<value>;

}  // namespace stagecraft::detail::jinja
