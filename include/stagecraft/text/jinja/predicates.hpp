#pragma once

#include <string_view>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/arguments.hpp"
#include "stagecraft/text/jinja/collections.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

/// `subject is test`.
inline bool passes(const value& subject, const call& test, budget& work) {
  const std::string_view name = test.name;
  if (name == "equalto" || name == "eq" || name == "==") return equal(subject, test.only("other"), work);
  if (name == "ne" || name == "!=") return !equal(subject, test.only("other"), work);
  if (name == "in") return contains(test.only("seq"), subject, work);

  for (const type kind :
       {type::undefined, type::none, type::boolean, type::integer, type::real, type::string, type::mapping}) {
    if (name == type_name(kind)) return subject.is(kind);
  }
  if (name == "defined") return !subject.is(type::undefined);
  if (name == "true" || name == "false")
    return subject.is(type::boolean) && subject.is_true() == (name == "true");
  if (name == "number") return subject.is_number();
  if (name == "iterable") return is_iterable(subject);
  if (name == "sequence")
    return is_iterable(subject) && !subject.is(type::view) && !subject.is(type::generator);
  require(name == "even" || name == "odd", "the test \"{}\" is not supported", name);
  return (subject.as_integer() % 2 == 0) == (name == "even");
}

}  // namespace stagecraft::detail::jinja
