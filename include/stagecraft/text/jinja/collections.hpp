#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/value.hpp"

// Equality, iteration, subscripts and slices, by Python's rules.
namespace stagecraft::detail::jinja {

inline std::size_t position_of(const value& wanted, const values& items, budget& work);

inline bool equal(const value& a, const value& b, budget& work) {
  work.spend_steps(1);
  if (a.is_integral() && b.is_integral()) return a.as_integer() == b.as_integer();
  if (a.is_number() && b.is_number()) return a.as_real() == b.as_real();
  if (a.kind() != b.kind() || a.size() != b.size()) return false;
  if (a.is(type::string)) return starts_with(a.as_string(), b.as_string(), work);
  if (a.is(type::function)) return a.name() == b.name();
  for (std::size_t i = 0; i < a.size(); ++i) {
    const std::size_t other = a.is(type::mapping) ? position_of(a.keys()[i], b.keys(), work) : i;
    if (other == not_found || !equal(a.items()[i], b.items()[other], work)) return false;
  }
  return a.index() == b.index();
}

inline std::size_t position_of(const value& wanted, const values& items, budget& work) {
  for (std::size_t at = 0; at < items.size(); ++at) {
    if (equal(items[at], wanted, work)) return at;
  }
  return not_found;
}

/// Orders two numbers or two strings.
inline bool less(const value& a, const value& b, budget& work) {
  if (a.is_integral() && b.is_integral()) return a.as_integer() < b.as_integer();
  if (!a.is(type::string)) return a.as_real() < b.as_real();
  const letter_span left = a.as_string();
  const letter_span right = b.as_string();
  work.spend_characters(std::min(left.size(), right.size()));
  return std::lexicographical_compare(left.begin(), left.end(), right.begin(), right.end(),
                                      [](letter x, letter y) { return x.code < y.code; });
}

/// The places of `keys` from the least to the greatest, equal ones in their own order.
inline std::vector<std::size_t> sorted_order(const values& keys, budget& work) {
  std::vector<std::size_t> order;
  for (std::size_t at = 0; at < keys.size(); ++at) {
    const auto place = std::partition_point(
        order.begin(), order.end(), [&](std::size_t other) { return !less(keys[at], keys[other], work); });
    work.spend_steps(static_cast<std::size_t>(order.end() - place) + 1);
    order.insert(place, at);
  }
  return order;
}

inline bool is_iterable(const value& subject) {
  return subject.is_sequence() || subject.is(type::string) || subject.is(type::mapping) ||
         subject.is(type::undefined);
}

/// What a loop over `subject` visits.
inline values elements_of(const value& subject, budget& work) {
  if (!is_iterable(subject)) subject.refuse_as("something to iterate over");
  work.spend_steps(subject.size());
  if (!subject.is(type::string)) return subject.is(type::mapping) ? subject.keys() : subject.items();
  values result;
  for (const letter each : subject.as_string()) result.push_back(value::string(letters{each}));
  return result;
}

inline values pairs_of(const value& mapping, budget& work) {
  if (!mapping.is(type::mapping)) mapping.refuse_as("a mapping");
  work.spend_steps(mapping.size());
  values pairs;
  for (std::size_t i = 0; i < mapping.size(); ++i) {
    pairs.push_back(value::sequence(type::tuple, {mapping.keys()[i], mapping.items()[i]}));
  }
  return pairs;
}

inline bool contains(const value& whole, const value& part, budget& work) {
  if (whole.is(type::string)) return position_of(part.as_string(), whole.as_string(), work) != not_found;
  if (!is_iterable(whole)) whole.refuse_as("something to look in");
  return position_of(part, whole.is(type::mapping) ? whole.keys() : whole.items(), work) != not_found;
}

inline bool is_mapping_method(std::string_view name) {
  return name == "items" || name == "keys" || name == "values" || name == "get" || name == "copy";
}

/// `subject[key]`, which is undefined when there is no such item.
inline value item_of(const value& subject, const value& key, budget& work) {
  if (subject.is(type::undefined)) subject.refuse_as("something to look in");
  if (subject.is(type::mapping)) {
    const std::size_t at = position_of(key, subject.keys(), work);
    if (at != not_found) return subject.items()[at];
  } else if (key.is_integral()) {
    const auto size = static_cast<std::int64_t>(subject.size());
    const std::int64_t index = key.as_integer();
    if (index >= -size && index < size) {
      const auto at = static_cast<std::size_t>(index < 0 ? index + size : index);
      return subject.is(type::string) ? value::string(subject.as_string().subspan(at, 1))
                                      : subject.items()[at];
    }
  }
  if (!key.is(type::string)) return {};
  work.spend_characters(key.size());
  const std::string name = key.name();
  return value::named(subject.is(type::mapping) && is_mapping_method(name) ? type::function : type::undefined,
                      name);
}

/// `subject[start:stop:step]`, with none for a bound that is left out.
inline value slice_of(const value& subject, const value& start, const value& stop, const value& step,
                      budget& work) {
  if (!subject.is(type::string) && !subject.is_sequence()) subject.refuse_as("a string or a list to slice");
  const auto size = static_cast<std::int64_t>(subject.size());
  const std::int64_t stride = step.is(type::none) ? 1 : std::clamp(step.as_integer(), -size - 1, size + 1);
  require(stride != 0, "a slice's step cannot be zero");
  const std::int64_t lowest = stride > 0 ? 0 : -1;
  const std::int64_t highest = lowest + size;
  const auto resolve = [&](const value& bound, std::int64_t fallback) {
    if (bound.is(type::none)) return fallback;
    return std::clamp(bound.as_integer() + (bound.as_integer() < 0 ? size : 0), lowest, highest);
  };
  const std::int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const std::int64_t end = resolve(stop, stride > 0 ? highest : lowest);

  letters text;
  values items;
  for (std::int64_t at = first; stride > 0 ? at < end : at > end; at += stride) {
    if (subject.is(type::string)) {
      text.push_back(subject.as_string()[static_cast<std::size_t>(at)]);
    } else {
      items.push_back(subject.items()[static_cast<std::size_t>(at)]);
    }
  }
  work.spend_characters(text.size());
  work.spend_steps(items.size());
  return subject.is(type::string) ? value::string(std::move(text))
                                  : value::sequence(subject.kind(), std::move(items));
}

}  // namespace stagecraft::detail::jinja
