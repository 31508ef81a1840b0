#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/collections.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/printer.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

inline std::int64_t integer_arithmetic(std::string_view symbol, std::int64_t a, std::int64_t b) {
  std::int64_t result = 0;
  bool overflows = false;
  if (symbol == "+") {
    overflows = __builtin_add_overflow(a, b, &result);
  } else if (symbol == "-") {
    overflows = __builtin_sub_overflow(a, b, &result);
  } else if (symbol == "*") {
    overflows = __builtin_mul_overflow(a, b, &result);
  } else if (b == -1) {
    return symbol == "%" ? 0 : integer_arithmetic("-", 0, a);
  } else {
    require(b != 0, "division by zero");
    const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
    result = symbol == "%" ? a % b + (rounds_down ? b : 0) : a / b - (rounds_down ? 1 : 0);
  }
  require(!overflows, "integers beyond 64 bits are not supported");
  return result;
}

inline value arithmetic(std::string_view symbol, const value& a, const value& b) {
  if (a.is_integral() && b.is_integral() && symbol != "/") {
    return value::integer(integer_arithmetic(symbol, a.as_integer(), b.as_integer()));
  }
  const double x = a.as_real();
  const double y = b.as_real();
  if (symbol == "+") return value::real(x + y);
  if (symbol == "-") return value::real(x - y);
  if (symbol == "*") return value::real(x * y);
  require(symbol == "/", "\"{}\" on a float is not supported", symbol);
  require(y != 0, "division by zero");
  return value::real(x / y);
}

inline value concatenated(const value& a, const value& b, budget& work) {
  if (a.is(type::string)) {
    letters text;
    append(text, a.as_string(), work);
    append(text, b.as_string(), work);
    return value::string(std::move(text));
  }
  if (a.kind() != b.kind()) b.refuse_as(fmt::format("a {}", type_name(a.kind())));
  work.spend_steps(a.size() + b.size());
  values items = a.items();
  items.insert(items.end(), b.items().begin(), b.items().end());
  return value::sequence(a.kind(), std::move(items));
}

inline letters repeated(letter_span unit, std::int64_t count, budget& work) {
  letters text;
  for (; count > 0 && !unit.empty(); --count) append(text, unit, work);
  return text;
}

/// Any binary operator that evaluates both sides.
inline value apply_operator(std::string_view symbol, const value& a, const value& b, budget& work) {
  if (symbol == "==" || symbol == "!=") return value::boolean(equal(a, b, work) == (symbol == "=="));
  if (symbol == "<" || symbol == ">=") return value::boolean(less(a, b, work) == (symbol == "<"));
  if (symbol == ">" || symbol == "<=") return value::boolean(less(b, a, work) == (symbol == ">"));
  if (symbol == "in" || symbol == "not in") return value::boolean(contains(b, a, work) == (symbol == "in"));
  if (symbol == "~") return concatenated(string_of(a, work), string_of(b, work), work);
  if (symbol == "+" && (a.is(type::string) || a.is(type::list) || a.is(type::tuple)))
    return concatenated(a, b, work);
  if (symbol == "*" && a.is(type::string))
    return value::string(repeated(a.as_string(), b.as_integer(), work));
  if (symbol == "*" && b.is(type::string)) return apply_operator(symbol, b, a, work);
  require(symbol != "%" || !a.is(type::string), "formatting a string with \"%\" is not supported");
  return arithmetic(symbol, a, b);
}

}  // namespace stagecraft::detail::jinja
