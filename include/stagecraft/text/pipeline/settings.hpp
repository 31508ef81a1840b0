#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail::tokenizing {

using json = nlohmann::json;

/// Calls `read` and puts the file's name in front of any error about its content.
template <class Read>
auto naming_file(const std::filesystem::path& file, Read read) {
  try {
    return read();
  } catch (const error& cause) {
    fail("{}: {}", file.string(), cause.what());
  }
}

/// The file's bytes after any byte-order mark.
[[gnu::cold]] inline std::string read_text(const std::filesystem::path& path, std::size_t max_bytes) {
  const input_file file(path);
  reject_git_lfs_pointer(file);
  require(file.size_bytes() <= max_bytes, "{} has {} bytes; the limit is {}", file.name(), file.size_bytes(),
          max_bytes);
  std::string text = file.read_text(0, file.size_bytes());
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

/// Null when the member is absent or null.
inline const json* find(const json& object, const char* key) {
  require(object.is_object(), "expected an object holding \"{}\", got {}", key, object.type_name());
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

[[gnu::cold]] inline const json& member(const json& object, const char* key, json::value_t type) {
  const json* found = find(object, key);
  require(found != nullptr, "\"{}\" is missing", key);
  require(found->type() == type, "\"{}\" should be of type {}, got {}", key, json(type).type_name(),
          found->type_name());
  return *found;
}

inline const json& object_at(const json& object, const char* key) {
  return member(object, key, json::value_t::object);
}

inline const json::array_t& array_at(const json& object, const char* key) {
  return member(object, key, json::value_t::array).get_ref<const json::array_t&>();
}

inline const std::string& string_at(const json& object, const char* key) {
  return member(object, key, json::value_t::string).get_ref<const std::string&>();
}

inline std::string_view string_or_empty(const json& object, const char* key) {
  return find(object, key) == nullptr ? std::string_view() : string_at(object, key);
}

inline bool flag_or(const json& object, const char* key, bool fallback) {
  return find(object, key) == nullptr ? fallback : member(object, key, json::value_t::boolean).get<bool>();
}

/// Appends the steps of a pipeline stage, in order. A stage is one step, or a "Sequence" that lists stages
/// under `list_key`.
inline void append_steps(std::vector<const json*>& steps, const json& stage, const char* list_key) {
  constexpr std::size_t max_steps = 16;  // A pre-tokenizer's steps are levels of recursion.
  if (string_at(stage, "type") == "Sequence") {
    for (const json& inner : array_at(stage, list_key)) append_steps(steps, inner, list_key);
  } else {
    require(steps.size() < max_steps, "more than {} \"{}\"", max_steps, list_key);
    steps.push_back(&stage);
  }
}

/// None for a null `stage`.
inline std::vector<const json*> steps_of(const json* stage, const char* list_key) {
  std::vector<const json*> steps;
  if (stage != nullptr) append_steps(steps, *stage, list_key);
  return steps;
}

}  // namespace stagecraft::detail::tokenizing
