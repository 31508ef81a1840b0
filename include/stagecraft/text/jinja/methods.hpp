#pragma once

#include <utf8proc.h>

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/arguments.hpp"
#include "stagecraft/text/jinja/collections.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/printer.hpp"
#include "stagecraft/text/jinja/value.hpp"

// Python's methods of strings and mappings.
namespace stagecraft::detail::jinja {

/// `method` is "strip", "lstrip" or "rstrip".
inline value stripped(letter_span text, std::string_view method, const value& characters, budget& work) {
  work.spend_characters(text.size());
  const auto drops = [&](const letter& each) {
    return characters.is_absent() ? is_blank(each.code)
                                  : position_of({&each, 1}, characters.as_string(), work) != not_found;
  };
  while (method != "rstrip" && !text.empty() && drops(text.front())) text = text.subspan(1);
  while (method != "lstrip" && !text.empty() && drops(text.back())) text = text.first(text.size() - 1);
  return value::string(text);
}

/// A negative or absent `limit` allows any number of cuts.
inline values split_at(letter_span text, letter_span separator, const value& limit, budget& work) {
  require(!separator.empty(), "an empty separator is not supported");
  work.spend_characters(text.size());
  values parts;
  for (std::int64_t cuts = limit.is_absent() ? -1 : limit.as_integer(); cuts != 0; cuts -= cuts > 0 ? 1 : 0) {
    const std::size_t at = position_of(separator, text, work);
    if (at == not_found) break;
    work.spend_steps(1);
    parts.push_back(value::string(text.first(at)));
    text = text.subspan(at + separator.size());
  }
  parts.push_back(value::string(text));
  return parts;
}

inline values split_at_blanks(letter_span text, const value& limit, budget& work) {
  work.spend_characters(text.size());
  values words;
  while (true) {
    while (!text.empty() && is_blank(text.front().code)) text = text.subspan(1);
    if (text.empty()) return words;
    const bool takes_rest = !limit.is_absent() && limit.as_integer() == std::ssize(words);
    std::size_t size = 0;
    while (size < text.size() && (takes_rest || !is_blank(text[size].code))) ++size;
    work.spend_steps(1);
    words.push_back(value::string(text.first(size)));
    text = text.subspan(size);
  }
}

inline value joined(const values& parts, letter_span separator, budget& work) {
  letters text;
  for (const value& part : parts) {
    if (&part != parts.data()) append(text, separator, work);
    append_text(text, part, work);
  }
  return value::string(std::move(text));
}

/// `method` is "lower", "upper", "capitalize" or "title". Each character maps to one character.
inline value recased(letter_span text, std::string_view method, budget& work) {
  letters result;
  append(result, text, work);
  bool starts_word = method != "lower";
  for (letter& each : result) {
    const auto code = static_cast<std::int32_t>(each.code);
    const bool raises = method == "upper" || starts_word;
    each.code = static_cast<char32_t>(raises ? utf8proc_toupper(code) : utf8proc_tolower(code)) & 0x1FFFFFU;
    starts_word = method == "title" && utf8proc_toupper(code) == utf8proc_tolower(code);
  }
  return value::string(std::move(result));
}

inline bool has_affix(letter_span text, bool at_end, const value& affixes, budget& work) {
  for (const value& affix : affixes.is(type::tuple) ? elements_of(affixes, work) : values{affixes}) {
    const letter_span wanted = affix.as_string();
    if (wanted.size() <= text.size() && starts_with(at_end ? text.last(wanted.size()) : text, wanted, work))
      return true;
  }
  return false;
}

inline value call_string_method(letter_span text, const call& method, budget& work) {
  const std::string_view name = method.name;
  if (name == "strip" || name == "lstrip" || name == "rstrip")
    return stripped(text, name, method.only("chars"), work);
  if (name == "startswith" || name == "endswith")
    return value::boolean(has_affix(text, name == "endswith", method.only("affix"), work));
  if (name == "join") return joined(elements_of(method.only("iterable"), work), text, work);
  if (name == "split") {
    const values given = method.bind({"sep", "maxsplit"});
    return value::sequence(type::list, given[0].is_absent()
                                           ? split_at_blanks(text, given[1], work)
                                           : split_at(text, given[0].as_string(), given[1], work));
  }
  if (name == "replace") {
    const values given = method.bind({"old", "new", "count"});
    return joined(split_at(text, given[0].as_string(), given[2], work), given[1].as_string(), work);
  }
  require(name == "lower" || name == "upper" || name == "capitalize" || name == "title",
          "the string method \"{}\" is not supported", name);
  method.require_no_arguments();
  return recased(text, name, work);
}

inline value call_method(const value& subject, const call& method, budget& work) {
  if (subject.is(type::string)) return call_string_method(subject.as_string(), method, work);
  const std::string_view name = method.name;
  if (subject.is_absent()) subject.refuse_as(fmt::format("something with the method \"{}\"", name));
  require(subject.is(type::mapping) && is_mapping_method(name), "the {} method \"{}\" is not supported",
          type_name(subject.kind()), name);
  if (name == "get") {
    const values given = method.bind({"key", "default"});
    const std::size_t at = position_of(given[0], subject.keys(), work);
    if (at != not_found) return subject.items()[at];
    return method.gives(1, "default") ? given[1] : value::none();
  }
  method.require_no_arguments();
  if (name == "copy") return subject;
  if (name == "items") return value::sequence(type::view, pairs_of(subject, work));
  work.spend_steps(subject.size());
  return value::sequence(type::view, name == "keys" ? subject.keys() : subject.items());
}

}  // namespace stagecraft::detail::jinja
