#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/engine/lowered_model.hpp"
#include "stagecraft/engine/packed_batch.hpp"

namespace stagecraft {

namespace detail {

inline bool wants(const tap& wanted, const stored_key& key) {
  return (wanted.key == key.name || wanted.key == tap::stored_keys) &&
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

inline void overwrite(std::span<const tap> taps, const stored_key& key, int first, int rows,
                      device_link& link) {
  for (const tap& one : taps) {
    const auto other = std::ranges::find(one.overwrite, key.order, &tapped_key::order);
    if (other == one.overwrite.end()) continue;
    require(other->width == key.values.width && other->values.size() >= key.values.elements(first + rows),
            "trace: the values for \"{}\" have another shape", key.name);
    link.from_host(&other->values[key.values.elements(first)], rows, key.values);
  }
}

}  // namespace detail

/// `model::trace` for any back end. `begin(chunk)` gives the step that runs a chunk.
[[gnu::cold]] inline std::vector<tapped_key> trace_chunk(
    lowered_model& lowered, const chunk& whole, std::span<const tap> taps,
    const std::function<running_step(const chunk&)>& begin) {
  const int size = static_cast<int>(whole.ids.size());
  const regime kind = lowered.regime_of({.tokens = size, .sequences = 1, .outputs = size});
  std::vector<std::string> names;
  for (const tap& wanted : taps) {
    if (wanted.key != tap::stored_keys) names.push_back(wanted.key);
  }
  const auto [tapping_plan, most_rows] =
      names.empty() ? std::pair(plan(), lowered.info().limits.outputs) : lowered.plan_with(kind, names);
  const plan& traced = names.empty() ? lowered.plan_of(kind) : tapping_plan;
  detail::require_stored(taps, traced.keys);

  std::vector<const lowered_group*> groups;
  for (const lowered_stage& stage : traced.stages) {
    for (const lowered_group& group : stage) groups.push_back(&group);
  }
  std::vector<const stored_key*> wanted;
  std::vector<tapped_key> results{{"logits", "", -1, traced.logits.width, {}}};
  for (const stored_key& key : traced.keys) {
    if (std::ranges::none_of(taps, [&](const tap& one) { return detail::wants(one, key); })) continue;
    wanted.push_back(&key);
    results.push_back({std::string(key.name),
                       std::string(key.op),
                       key.layer,
                       key.values.width,
                       {},
                       key.order,
                       groups[key.group]->name});
  }

  for (const chunk& piece : traced_pieces(whole, most_rows)) {
    const int first = piece.start - whole.start;
    const int rows = piece.outputs;
    const running_step step = begin(piece);
    std::size_t launched = 0;
    const auto read = [&](const tensor& source, std::size_t launches, std::vector<float>& values) {
      traced.run(step, std::exchange(launched, launches), launches);
      values.resize(source.elements(first + rows));
      step.own.link->to_host(source, rows, &values[source.elements(first)]);
    };
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      read(wanted[i]->values, wanted[i]->launches, results[i + 1].values);
      detail::overwrite(taps, *wanted[i], first, rows, *step.own.link);
    }
    read(traced.logits, traced.launches.size(), results.front().values);
  }
  return results;
}

}  // namespace stagecraft
