#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/arguments.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/operators.hpp"
#include "stagecraft/text/jinja/printer.hpp"
#include "stagecraft/text/jinja/value.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::jinja {

inline bool is_global_function(std::string_view name) {
  return name == "namespace" || name == "range" || name == "raise_exception" || name == "strftime_now";
}

inline value range_of(const call& function, budget& work) {
  values bounds = function.bind({"start", "stop", "step"});
  if (function.positional.size() == 1) bounds = {value::integer(0), bounds[0], {}};
  const std::int64_t stop = bounds[1].as_integer();
  const std::int64_t step = bounds[2].is(type::undefined) ? 1 : bounds[2].as_integer();
  require(step != 0, "a range's step cannot be zero");
  values numbers;
  for (std::int64_t at = bounds[0].as_integer(); step > 0 ? at < stop : at > stop;
       at = integer_arithmetic("+", at, step)) {
    work.spend_steps(1);
    numbers.push_back(value::integer(at));
  }
  return value::sequence(type::view, std::move(numbers));
}

inline value local_time_as(const value& format, budget& work) {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  ::localtime_r(&now, &parts);
  std::array<char, 256> buffer{};
  work.spend_characters(format.size() + buffer.size());
  const std::string pattern = to_utf8(format.as_string());
  std::string bytes(buffer.data(), std::strftime(buffer.data(), buffer.size(), pattern.c_str(), &parts));
  require(!bytes.empty() || pattern.empty(), "\"strftime_now\" is supported for results under {} bytes",
          buffer.size());
  // The format may be the caller's, so the result is not trusted to hold markers.
  return value::string(to_letters(utf8::take_repaired(bytes, false, false), true));
}

/// Any global function but `namespace`, whose result the interpreter owns.
inline value call_function(const call& function, budget& work) {
  if (function.name == "range") return range_of(function, work);
  if (function.name == "strftime_now") return local_time_as(function.only("format"), work);
  require(function.name == "raise_exception", "the function \"{}\" is not supported", function.name);
  fail("{}", to_utf8(string_of(function.only("message"), work).as_string()));
}

}  // namespace stagecraft::detail::jinja
