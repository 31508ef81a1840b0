#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <map>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/checkpoint/memory_tensors.hpp"
#include "stagecraft/checkpoint/safetensors_file.hpp"
#include "stagecraft/engine/model.hpp"

/// Hunting a wrong number: a model's keys beside its twin's, or beside a dump from elsewhere.
namespace stagecraft {

/// How far one key is from its reference, at the position where it is furthest.
struct key_error {
  std::string key;
  std::string ops;  ///< That write it.
  int layer = -1;
  int position = 0;
  double error = 0;  ///< The length of the difference over that of the reference; infinite for a NaN.
};

struct check_report {
  std::vector<key_error> keys;  ///< In the order that they were written.
  double tolerance = 0;

  /// Null if there is none.
  [[nodiscard]] const key_error* first_departure() const {
    const auto found =
        std::ranges::find_if(keys, [&](const key_error& key) { return key.error > tolerance; });
    return found == keys.end() ? nullptr : &*found;
  }
};

/// Several times what rounding does to one group of operations.
constexpr double usual_tolerance(element_type type) {
  if (type == element_type::f32) return 1e-3;
  return type == element_type::bf16 ? 0.08 : 0.01;
}

namespace detail {

inline key_error compare_key(const tapped_key& key, std::span<const float> reference, int first_position) {
  key_error worst{key.key, key.group.empty() ? key.op : key.group, key.layer, first_position};
  for (std::size_t row = 0; row * key.width < key.values.size(); ++row) {
    double difference = 0;
    double length = 0;
    for (std::size_t i = row * key.width; i < (row + 1) * key.width; ++i) {
      if (key.values[i] != reference[i]) difference += std::pow(double{key.values[i]} - reference[i], 2);
      if (std::isfinite(reference[i])) length += std::pow(reference[i], 2);
    }
    const double ratio = difference == 0 ? 0 : std::sqrt(difference / length);
    const double error = std::isnan(ratio) ? HUGE_VAL : ratio;
    if (error > worst.error)
      worst = {worst.key, worst.ops, key.layer, first_position + static_cast<int>(row), error};
  }
  return worst;
}

/// "layers.3.output", or the bare key outside the layers. A name that comes again gets ".1", ".2" and so on.
inline std::vector<std::string> dump_names(std::span<const tapped_key> keys) {
  std::map<std::string, int> seen;
  std::vector<std::string> names;
  for (const tapped_key& key : keys) {
    const std::string name = key.layer < 0 ? key.key : fmt::format("layers.{}.{}", key.layer, key.key);
    const int before = seen[name]++;
    names.push_back(before == 0 ? name : fmt::format("{}.{}", name, before));
  }
  return names;
}

}  // namespace detail

/// Runs `ids` through a model and through its `native` twin, loaded with the same edits: the last two as
/// decoding steps, the others as a prompt. The twin goes on from the model's value of each key, so an error
/// shows at its own operation and not after it. This overwrites both caches.
inline check_report check_against_twin(model& subject, model& twin, std::span<const token_id> ids) {
  const int size = static_cast<int>(ids.size());
  require_between("the number of tokens to check", size, 1,
                  std::min(subject.info().max_context, twin.info().max_context));
  std::vector<int> pages(ceil_div(size, subject.info().limits.page_tokens));
  std::iota(pages.begin(), pages.end(), 0);
  check_report report{{}, usual_tolerance(subject.info().type)};
  for (int start = 0; start < size;) {
    const int count = std::clamp(size - 2 - start, 1, std::min(64, subject.info().limits.outputs));
    const chunk part{.ids = ids.subspan(start, count),
                     .start = start,
                     .pages = pages,
                     .outputs = count,
                     .planned_length = size};
    std::vector<tap> all{{std::string(tap::stored_keys)}};
    const std::vector<tapped_key> own = subject.trace(part, all);
    all.front().overwrite = std::span(own).subspan(1);
    const std::vector<tapped_key> expected = twin.trace(part, all);
    for (const tapped_key& key : all.front().overwrite) {
      const auto reference =
          std::ranges::find(expected.begin() + 1, expected.end(), key.order, &tapped_key::order);
      require(reference != expected.end() && reference->key == key.key,
              "the twin has no key \"{}\" in layer {}", key.key, key.layer);
      report.keys.push_back(detail::compare_key(key, reference->values, start));
    }
    start += count;
  }
  return report;
}

/// Saves keys as fp32 [positions, width], under names such as "layers.3.output" and "logits".
inline void save_keys(const std::filesystem::path& path, std::span<const tapped_key> keys) {
  memory_tensors tensors;
  const std::vector<std::string> names = detail::dump_names(keys);
  for (std::size_t i = 0; i < keys.size(); ++i)
    tensors.add(names[i], {std::ssize(keys[i].values) / keys[i].width, keys[i].width}, keys[i].values);
  save_safetensors(path, tensors);
}

/// Compares keys with each tensor of a dump, which names them as `save_keys` does. Errors add up along a
/// model here, so a 16-bit run may need more than the `usual_tolerance`.
inline check_report compare_keys(std::span<const tapped_key> keys, const tensor_source& dump,
                                 double tolerance) {
  const std::vector<std::string> names = detail::dump_names(keys);
  require(!dump.names().empty(), "the dump has no tensors");
  for (const std::string& name : dump.names())
    require(std::ranges::count(names, name) > 0, "the dump has a tensor {}, which is none of the tapped keys",
            name);
  check_report report{{}, tolerance};
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (!dump.contains(names[i])) continue;
    const tapped_key& key = keys[i];
    const tensor_info about = dump.info(names[i]);
    require(about.size_bytes() == key.values.size() * size_of(about.type) && !about.shape.empty() &&
                about.shape.back() == key.width,
            "the dump's {} has shape [{}]; the key has [{}, {}]", names[i], fmt::join(about.shape, ", "),
            key.values.size() / key.width, key.width);
    report.keys.push_back(
        detail::compare_key(key, detail::read_as_floats(dump, names[i], 0, key.values.size()), 0));
  }
  return report;
}

}  // namespace stagecraft
