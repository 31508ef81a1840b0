#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/value.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::jinja {

/// The caller's data, with every character marked as the caller's. `origin` names it in errors.
inline value from_caller(const nlohmann::ordered_json& data, std::string_view origin, std::size_t depth = 0) {
  require(depth <= max_nesting, "\"{}\" nests more than {} deep", origin, max_nesting);
  const auto string_from = [&](const std::string& text) {
    utf8::require_valid(text, fmt::format("a string in \"{}\"", origin));
    return value::string(to_letters(text, true));
  };
  if (data.is_null()) return value::none();
  if (data.is_boolean()) return value::boolean(data.get<bool>());
  if (data.is_number_float()) return value::real(data.get<double>());
  if (data.is_number()) {
    require(!data.is_number_unsigned() || data.get<std::uint64_t>() <= INT64_MAX,
            "\"{}\" holds an integer above 2^63 - 1", origin);
    return value::integer(data.get<std::int64_t>());
  }
  if (data.is_string()) return string_from(data.get_ref<const std::string&>());
  require(data.is_structured(), "\"{}\" holds {} data", origin, data.type_name());

  values keys;
  values items;
  for (auto entry = data.begin(); entry != data.end(); ++entry) {
    if (data.is_object()) keys.push_back(string_from(entry.key()));
    items.push_back(from_caller(entry.value(), origin, depth + 1));
  }
  return data.is_object() ? value::mapping(std::move(keys), std::move(items))
                          : value::sequence(type::list, std::move(items));
}

/// A message as transformers shows it to a template: without its null members, and with its reasoning under
/// both of the names that templates read.
inline value from_message(const nlohmann::ordered_json& message) {
  const value given = from_caller(message, "messages");
  values keys;
  values items;
  const auto place_of = [&](std::string_view key) {
    std::size_t at = 0;
    while (at < keys.size() && keys[at].name() != key) ++at;
    return at;
  };
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given.items()[i].is(type::none)) continue;
    keys.push_back(given.keys()[i]);
    items.push_back(given.items()[i]);
  }
  for (const std::string_view key : {"reasoning_content", "thinking", "reasoning"}) {
    if (place_of(key) == keys.size()) continue;
    const value reasoning = items[place_of(key)];
    for (const std::string_view alias : {"thinking", "reasoning_content"}) {
      if (place_of(alias) != keys.size()) continue;
      keys.push_back(value::string(alias));
      items.push_back(reasoning);
    }
    break;
  }
  return value::mapping(std::move(keys), std::move(items));
}

}  // namespace stagecraft::detail::jinja
