#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// Printing a JSON value recurses once for each level, so the depth is bounded.
inline constexpr int max_json_depth = 64;

/// Finds what the parser would let through (deep nesting) or explain badly (Python's non-finite numbers).
/// Returns how many keys the outermost object spells, of which the parser would keep only those that differ.
inline std::size_t screen_json(std::string_view text, std::string_view origin) {
  std::size_t keys = 0;
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char character = text[i];
    if (character == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (character == '\\') ++i;
    } else if (character == '[' || character == '{') {
      require(++depth <= max_json_depth, "{} nests deeper than the limit of {} levels", origin,
              max_json_depth);
    } else if (character == ']' || character == '}') {
      --depth;
    } else if (character == ':') {
      keys += depth == 1 ? 1 : 0;
    } else if (text.substr(i).starts_with("NaN") || text.substr(i).starts_with("Infinity")) {
      fail("{}: line {} has {}, which Python writes but JSON does not allow; replace it with a finite number",
           origin, std::ranges::count(text.substr(0, i), '\n') + 1, character == 'N' ? "NaN" : "Infinity");
    }
  }
  return keys;
}

/// `origin` names the text in errors.
inline nlohmann::json parse_json_object(std::string_view text, std::string_view origin,
                                        std::size_t max_bytes) {
  require(text.size() <= max_bytes, "{} has {} bytes; the limit is {}", origin, text.size(), max_bytes);
  require(!text.empty(), "{} is empty", origin);
  screen_json(text, origin);
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& problem) {
    const std::string_view message = problem.what();
    fail("{} is not valid JSON in UTF-8: {:.300}", origin, message.substr(message.find("] ") + 2));
  }
  require(value.is_object(), "{} holds a JSON {}; expected an object", origin, value.type_name());
  return value;
}

[[gnu::cold]] inline nlohmann::json read_json_object(const std::filesystem::path& path,
                                                     std::size_t max_bytes) {
  const input_file file(path);
  require(file.size_bytes() <= max_bytes, "{} has {} bytes; the limit is {}", file.name(), file.size_bytes(),
          max_bytes);
  reject_git_lfs_pointer(file);
  return parse_json_object(file.read_text(0, file.size_bytes()), file.name(), max_bytes);
}

/// The value as ASCII JSON, short enough for a message.
[[gnu::cold]] inline std::string json_excerpt(const nlohmann::json& value) {
  constexpr std::size_t max_length = 80;
  const std::string text = value.dump(-1, ' ', true);
  return text.size() <= max_length ? text : text.substr(0, max_length) + "...";
}

}  // namespace stagecraft::detail
