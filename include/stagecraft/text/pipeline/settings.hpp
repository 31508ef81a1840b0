#pragma once

#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <system_error>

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
inline std::string read_text(const std::filesystem::path& path, std::size_t max_bytes) {
  const input_file file(path);
  reject_git_lfs_pointer(file);
  require(file.size_bytes() <= max_bytes, "{} has {} bytes; the limit is {}", file.name(), file.size_bytes(),
          max_bytes);
  std::string text = file.read_text(0, file.size_bytes());
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

/// A dangling link counts, so that reading it is an error and its settings are not silently lost.
inline bool is_present(const std::filesystem::path& file) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(file, ignored));
}

/// Null when the member is absent or null.
inline const json* find(const json& object, const char* key) {
  require(object.is_object(), "expected an object holding \"{}\", got {}", key, object.type_name());
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

inline const json& member(const json& object, const char* key, json::value_t type) {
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

/// Calls `visit(type, settings)` for each step of a pipeline stage, in order. A stage is null, one step, or
/// a "Sequence" that lists stages under `list_key`.
template <class Visit>
void for_each_step(const json* stage, const char* list_key, const Visit& visit) {
  if (stage == nullptr) return;
  const std::string& type = string_at(*stage, "type");
  if (type != "Sequence") return visit(type, *stage);
  for (const json& inner : array_at(*stage, list_key)) for_each_step(&inner, list_key, visit);
}

}  // namespace stagecraft::detail::tokenizing
