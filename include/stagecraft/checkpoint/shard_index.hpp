#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/json_file.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

inline constexpr const char* safetensors_file = "model.safetensors";
inline constexpr const char* pytorch_file = "pytorch_model.bin";
inline constexpr std::size_t max_shard_index_bytes = 100'000'000;

/// The name of the index that stands in for a weights file when that is cut into shards.
inline std::string index_of(const char* weights_file) { return std::string(weights_file) + ".index.json"; }

/// Whether `folder / name` is below any folder. Only the spelling counts, since every file in a Hugging Face
/// snapshot is a link that leads out of it.
[[gnu::cold]] inline bool stays_inside_folder(const std::string& name) {
  const std::filesystem::path path(name);
  return path.is_relative() && path.has_filename() && name.find('\0') == std::string::npos &&
         std::none_of(path.begin(), path.end(), [](const auto& part) { return part == ".."; });
}

/// The names of the tensors in each shard, by the shard's path relative to the index's folder.
[[gnu::cold]] inline std::map<std::string, std::vector<std::string>> read_shard_index(
    const std::filesystem::path& path) {
  const std::string origin = path.string();
  const auto index = read_json_object(path, max_shard_index_bytes);
  const auto weight_map = index.find("weight_map");
  require(weight_map != index.end() && weight_map->is_object() && !weight_map->empty(),
          "{} has no weight_map that says which file holds each tensor", origin);

  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, shard] : weight_map->get_ref<const nlohmann::json::object_t&>()) {
    if (!shard.is_string()) {
      fail("{}: the shard of {} is {}; expected a file name", origin, tensor, json_excerpt(shard));
    }
    shards[shard.get<std::string>()].push_back(tensor);
  }
  for (const auto& [shard, tensors] : shards) {
    require(stays_inside_folder(shard), "{} points outside its folder: the shard of {} is {}", origin,
            tensors.front(), json_excerpt(shard));
  }
  return shards;
}

}  // namespace stagecraft::detail
