#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/checkpoint/json_file.hpp"
#include "stagecraft/checkpoint/stored_tensor.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// The limit that the format sets.
inline constexpr std::size_t max_safetensors_header_bytes = 100'000'000;

/// The list of non-negative integers under `field`.
[[gnu::cold]] inline std::vector<std::int64_t> read_counts(const nlohmann::json& entry, const char* field,
                                                           std::string_view where) {
  const auto list = entry.find(field);
  require(list != entry.end() && list->is_array(), "{} has no list named {}", where, field);
  std::vector<std::int64_t> counts;
  for (const auto& item : *list) {
    if (!item.is_number_unsigned() || !std::in_range<std::int64_t>(item.get<std::uint64_t>())) {
      fail("{} has {} {}; expected whole numbers from 0 to 2^63 - 1", where, field, json_excerpt(*list));
    }
    counts.push_back(item.get<std::int64_t>());
  }
  return counts;
}

[[gnu::cold]] inline stored_tensor read_tensor_entry(const std::string& name, const nlohmann::json& entry,
                                                     std::string_view file_name) {
  const std::string where = fmt::format("{}: tensor {}", file_name, name);
  const auto dtype = entry.find("dtype");
  require(dtype != entry.end() && dtype->is_string(), "{} has no dtype", where);
  const auto offsets = read_counts(entry, "data_offsets", where);
  require(offsets.size() == 2 && offsets[0] <= offsets[1],
          "{} has data_offsets [{}]; expected a start, then an end", where, fmt::join(offsets, ", "));
  stored_tensor tensor{name, dtype->get<std::string>(), read_counts(entry, "shape", where),
                       static_cast<std::uint64_t>(offsets[0]), static_cast<std::uint64_t>(offsets[1])};

  if (const auto element_bits = dtype_bits(tensor.dtype)) {
    std::int64_t bits = *element_bits;
    for (const std::int64_t extent : tensor.shape) {
      require(extent == 0 || bits <= std::numeric_limits<std::int64_t>::max() / extent,
              "{} has shape [{}], whose size overflows", where, fmt::join(tensor.shape, ", "));
      bits *= extent;
    }
    require(bits % 8 == 0, "{} has {} bits, which is not a whole number of bytes", where, bits);
    require(bits / 8 == offsets[1] - offsets[0], "{} has {} bytes, but {} [{}] takes {}", where,
            offsets[1] - offsets[0], tensor.dtype, fmt::join(tensor.shape, ", "), bits / 8);
  }
  return tensor;
}

/// The format has the tensors cover the data exactly, with no overlap, gap or tail.
[[gnu::cold]] inline void check_coverage(const std::vector<stored_tensor>& tensors,
                                         std::uint64_t data_offset_bytes, const input_file& file) {
  std::vector<const stored_tensor*> by_offset(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) by_offset[i] = &tensors[i];
  std::sort(by_offset.begin(), by_offset.end(), [](const auto* left, const auto* right) {
    return std::tie(left->begin_bytes, left->end_bytes) < std::tie(right->begin_bytes, right->end_bytes);
  });
  std::uint64_t covered_bytes = 0;
  std::string_view previous;
  for (const stored_tensor* tensor : by_offset) {
    require(tensor->begin_bytes >= covered_bytes, "{}: tensors {} and {} overlap", file.name(), previous,
            tensor->name);
    require(tensor->begin_bytes == covered_bytes, "{}: there is a gap of {} bytes before tensor {}",
            file.name(), tensor->begin_bytes - covered_bytes, tensor->name);
    covered_bytes = tensor->end_bytes;
    previous = tensor->name;
  }
  const std::uint64_t expected_bytes = data_offset_bytes + covered_bytes;
  require(file.size_bytes() >= expected_bytes,
          "{} is cut short: it has {} bytes, but its header describes {}", file.name(), file.size_bytes(),
          expected_bytes);
  require(file.size_bytes() == expected_bytes, "{} has {} bytes after its last tensor", file.name(),
          file.size_bytes() - expected_bytes);
}

/// Reads the header and checks it against the format and the file's size.
[[gnu::cold]] inline std::vector<stored_tensor> read_safetensors_header(const input_file& file) {
  std::uint64_t json_bytes = 0;
  require(file.size_bytes() >= sizeof json_bytes, "{} is cut short: it has only {} bytes", file.name(),
          file.size_bytes());
  file.read(0, std::as_writable_bytes(std::span(&json_bytes, 1)));
  require(json_bytes <= max_safetensors_header_bytes,
          "{} is not a safetensors file: it claims a header of {} bytes, and the limit is {}", file.name(),
          json_bytes, max_safetensors_header_bytes);

  const std::uint64_t data_offset_bytes = sizeof json_bytes + json_bytes;
  require(file.size_bytes() >= data_offset_bytes,
          "{} is cut short: it has {} bytes, but its header alone takes {}", file.name(), file.size_bytes(),
          data_offset_bytes);
  const std::string text = file.read_text(sizeof json_bytes, json_bytes);
  const std::string origin = "the header of " + file.name();
  const auto entries = parse_json_object(text, origin, max_safetensors_header_bytes);
  require(screen_json(text, origin) == entries.size(), "{} has a name twice, which the format forbids",
          origin);
  std::vector<stored_tensor> tensors;
  for (const auto& [name, entry] : entries.get_ref<const nlohmann::json::object_t&>()) {
    if (name != "__metadata__") tensors.push_back(read_tensor_entry(name, entry, file.name()));
  }
  check_coverage(tensors, data_offset_bytes, file);
  for (stored_tensor& tensor : tensors) {
    tensor.begin_bytes += data_offset_bytes;
    tensor.end_bytes += data_offset_bytes;
  }
  return tensors;
}

}  // namespace stagecraft::detail
