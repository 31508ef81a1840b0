#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/engine/lowered_model.hpp"

namespace stagecraft {

namespace detail {

inline bool wants(const tap& wanted, const stored_key& key) {
  return wanted.key == key.name &&
         (wanted.layers.empty() || std::ranges::count(wanted.layers, key.layer) > 0);
}

/// Throws unless the plan stores every tap in every layer that it names.
inline void require_stored(std::span<const tap> taps, const std::vector<stored_key>& keys) {
  const auto has = [&](const tap& wanted) {
    return std::ranges::any_of(keys, [&](const stored_key& key) { return wants(wanted, key); });
  };
  for (const tap& wanted : taps) {
    if (!has({wanted.key})) {
      std::set<std::string_view> known;
      for (const stored_key& key : keys) known.insert(key.name);
      fail("no operation writes a key \"{}\"; among the model's keys are {}", wanted.key,
           fmt::join(known, ", "));
    }
    for (const int layer : wanted.layers)
      require(has({wanted.key, {layer}}), "layer {} writes no key \"{}\"", layer, wanted.key);
  }
}

}  // namespace detail

/// `model::trace` for any back end. `begin(chunk)` gives the step that runs a chunk, and `read(target,
/// source, bytes)` copies to the host what the kernels so far have written.
template <class Backend>
std::vector<tapped_key> trace_chunk(lowered_model<Backend>& lowered, const chunk& whole,
                                    std::span<const tap> taps,
                                    const std::function<typename Backend::step(const chunk&)>& begin,
                                    const std::function<void(void*, const void*, std::size_t)>& read) {
  std::vector<std::string> names;
  for (const tap& wanted : taps) names.push_back(wanted.key);
  const auto [traced, most_rows] = lowered.plan_with(names);
  detail::require_stored(taps, traced.keys);
  std::vector<stored_key> wanted{{"logits", "", -1, traced.logits, traced.launches.size()}};
  for (const stored_key& key : traced.keys) {
    if (std::ranges::any_of(taps, [&](const tap& one) { return detail::wants(one, key); }))
      wanted.push_back(key);
  }
  std::vector<tapped_key> results;
  results.reserve(wanted.size());
  for (const stored_key& key : wanted)
    results.push_back({std::string(key.name), std::string(key.op), key.layer, key.values.width, {}});

  for (int first = 0; first < std::ssize(whole.ids); first += most_rows) {
    const int rows = std::min(most_rows, static_cast<int>(whole.ids.size()) - first);
    const auto step = begin({.ids = whole.ids.subspan(first, rows),
                             .start = whole.start + first,
                             .pages = whole.pages,
                             .outputs = rows,
                             .planned_length = whole.planned_length});
    std::size_t launched = 0;
    for (std::size_t i = 1; i <= wanted.size(); ++i) {  // The logits come last.
      const stored_key& key = wanted[i % wanted.size()];
      for (; launched < key.launches; ++launched) traced.launches[launched].run(step);
      std::vector<float>& values = results[i % wanted.size()].values;
      const std::size_t count = static_cast<std::size_t>(rows) * key.values.width;
      values.resize(values.size() + count);
      std::vector<std::byte> stored(count * size_of(key.values.type));
      read(stored.data(), key.values.data, stored.size());
      detail::convert(stored.data(), key.values.type, &values[values.size() - count], element_type::f32,
                      count);
    }
  }
  return results;
}

}  // namespace stagecraft
