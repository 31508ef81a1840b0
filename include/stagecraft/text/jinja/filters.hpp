#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/arguments.hpp"
#include "stagecraft/text/jinja/collections.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/methods.hpp"
#include "stagecraft/text/jinja/operators.hpp"
#include "stagecraft/text/jinja/predicates.hpp"
#include "stagecraft/text/jinja/printer.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

inline value apply_filter(const value& subject, const call& filter, budget& work);

/// transformers' own `tojson`, which keeps the order of keys and escapes neither HTML nor non-ASCII.
inline value to_json_text(const value& subject, const call& filter, budget& work) {
  const values given = filter.bind({"ensure_ascii", "indent", "separators", "sort_keys"});
  print_style style{.as_json = true, .ensure_ascii = given[0].is_true(), .sort_keys = given[3].is_true()};
  if (!given[1].is_absent()) {
    style.indent = given[1].is(type::string) ? repeated(given[1].as_string(), 1, work)
                                             : repeated(to_letters(" "), given[1].as_integer(), work);
    style.item_separator = to_letters(",");
  }
  if (!given[2].is_absent()) {
    require(given[2].items().size() == 2, "\"separators\" should be two strings");
    style.item_separator = repeated(given[2].items()[0].as_string(), 1, work);
    style.key_separator = repeated(given[2].items()[1].as_string(), 1, work);
  }
  letters text;
  printer(text, style, work).print(subject);
  return value::string(std::move(text));
}

/// Follows a path such as "function.name".
inline value at_path(value subject, const value& path, budget& work) {
  if (!path.is(type::string)) return item_of(subject, path, work);
  for (const value& key : split_at(path.as_string(), to_letters("."), {}, work)) {
    const char32_t first = key.size() == 0 ? 0 : key.as_string().front().code;
    require(first < '0' || first > '9', "an index in an attribute path is not supported");
    subject = item_of(subject, key, work);
  }
  return subject;
}

/// `select`, `reject`, `selectattr` and `rejectattr`.
inline value selected(const value& subject, const call& filter, budget& work) {
  const bool by_attribute = filter.name.ends_with("attr");
  require(!by_attribute || !filter.positional.empty(), "\"{}\" needs an attribute", filter.name);
  const std::size_t test_at = by_attribute ? 1 : 0;
  const bool has_test = filter.positional.size() > test_at;
  const call test = has_test ? filter.forwarded(test_at) : call{.name = ""};
  values kept;
  for (const value& item : subject.is_true() ? elements_of(subject, work) : values()) {
    const value tested = by_attribute ? at_path(item, filter.positional[0], work) : item;
    if ((has_test ? passes(tested, test, work) : tested.is_true()) == filter.name.starts_with("select"))
      kept.push_back(item);
  }
  return value::sequence(type::generator, std::move(kept));
}

inline value mapped(const value& subject, const call& filter, budget& work) {
  values items = subject.is_true() ? elements_of(subject, work) : values();
  if (filter.positional.empty()) {
    const values given = filter.bind({"attribute", "default"});
    for (value& item : items) {
      item = at_path(item, given[0], work);
      if (item.is(type::undefined) && !given[1].is_absent()) item = given[1];
    }
  } else {
    const call inner = filter.forwarded(0);
    require(inner.name != "map", R"("map" inside "map" is not supported)");
    for (value& item : items) item = apply_filter(item, inner, work);
  }
  return value::sequence(type::generator, std::move(items));
}

/// `dictsort`: by key, ignoring case.
inline value sorted_pairs(const value& mapping, budget& work) {
  const values pairs = pairs_of(mapping, work);
  values keys = mapping.keys();
  for (value& key : keys) {
    if (key.is(type::string)) key = recased(key.as_string(), "lower", work);
  }
  values result;
  for (const std::size_t at : sorted_order(keys, work)) result.push_back(pairs[at]);
  return value::sequence(type::list, std::move(result));
}

inline value apply_plain_filter(const value& subject, std::string_view name, budget& work) {
  if (name == "string") return string_of(subject, work);
  if (name == "list") return value::sequence(type::list, elements_of(subject, work));
  if (name == "dictsort") return sorted_pairs(subject, work);
  if (name == "items")
    return value::sequence(type::generator, subject.is(type::undefined) ? values() : pairs_of(subject, work));
  if (name == "lower" || name == "upper" || name == "capitalize")
    return recased(string_of(subject, work).as_string(), name, work);
  if (name == "length" || name == "count") {
    if (!is_iterable(subject) || subject.is(type::generator)) subject.refuse_as("something with a length");
    return value::count(subject.size());
  }
  require(name == "first" || name == "last" || name == "reverse", "the filter \"{}\" is not supported", name);
  if (name == "reverse" && subject.is(type::string))
    return slice_of(subject, value::none(), value::none(), value::integer(-1), work);
  values items = elements_of(subject, work);
  if (name != "first") std::reverse(items.begin(), items.end());
  if (name == "reverse") return value::sequence(type::generator, std::move(items));
  return items.empty() ? value() : items.front();
}

/// `subject | filter`.
inline value apply_filter(const value& subject, const call& filter, budget& work) {
  const std::string_view name = filter.name;
  if (name == "tojson") return to_json_text(subject, filter, work);
  if (name == "map") return mapped(subject, filter, work);
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr")
    return selected(subject, filter, work);
  if (name == "trim")
    return stripped(string_of(subject, work).as_string(), "strip", filter.only("chars"), work);
  if (name == "replace") return call_method(string_of(subject, work), filter, work);
  if (name == "join")
    return joined(elements_of(subject, work), string_of(filter.only("d"), work).as_string(), work);
  if (name == "default" || name == "d") {
    const values given = filter.bind({"default_value", "boolean"});
    if (!subject.is(type::undefined) && (subject.is_true() || !given[1].is_true())) return subject;
    return filter.gives(0, "default_value") ? given[0] : value::string("");
  }
  // An unknown filter is refused by its own name before its arguments are.
  value result = apply_plain_filter(subject, name, work);
  filter.require_no_arguments();
  return result;
}

}  // namespace stagecraft::detail::jinja
