#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <string>
#include <utility>

#include "stagecraft/checkpoint/json_file.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/settings.hpp"

namespace stagecraft::detail::tokenizing {

inline constexpr std::array named_token_keys = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                "pad_token", "cls_token", "mask_token"};
inline constexpr std::array listed_token_keys = {"additional_special_tokens", "extra_special_tokens"};

/// An empty object when the file is absent.
[[gnu::cold]] inline json read_optional_object(const std::filesystem::path& file) {
  constexpr std::size_t max_bytes = std::size_t{1} << 26U;
  return is_present(file) ? read_json_object(file, max_bytes) : json::object();
}

/// `tokenizer_config.json`. As in transformers, the older `special_tokens_map.json` overrides it unless it
/// has an `added_tokens_decoder`.
[[gnu::cold]] inline json read_tokenizer_config(const std::filesystem::path& folder) {
  json config = read_optional_object(folder / "tokenizer_config.json");
  if (config.contains("added_tokens_decoder")) return config;
  json named_tokens = read_optional_object(folder / "special_tokens_map.json");
  for (auto& [key, token] : named_tokens.get_ref<json::object_t&>()) config[key] = std::move(token);
  return config;
}

/// A config writes a token as a string or as an object with flags. `key` names it in an error.
inline const std::string& token_content(const json& token, const char* key) {
  if (token.is_string()) return token.get_ref<const std::string&>();
  require(token.is_object(), "\"{}\" should hold a string or an object, got {}", key, token.type_name());
  return string_at(token, "content");
}

/// Whether `config` names `content` as a special token.
[[gnu::cold]] inline bool is_named(const json& config, const std::string& content) {
  for (const char* key : named_token_keys) {
    if (const json* token = find(config, key); token != nullptr && token_content(*token, key) == content)
      return true;
  }
  for (const char* key : listed_token_keys) {
    if (find(config, key) == nullptr) continue;
    for (const json& token : *find(config, key)) {
      if (token_content(token, key) == content) return true;
    }
  }
  return false;
}

/// Gives a `config` that has no `added_tokens_decoder` the one that the older `added_tokens.json` implies.
[[gnu::cold]] inline void include_added_tokens(const std::filesystem::path& folder, json& config) {
  if (config.contains("added_tokens_decoder")) return;
  const std::filesystem::path path = folder / "added_tokens.json";
  const json ids = read_optional_object(path);
  for (const auto& [content, id] : ids.get_ref<const json::object_t&>()) {
    require(id.is_number_unsigned(), "{}: the id of \"{}\" should be an integer from 0 up", path.native(),
            content);
    const bool special = is_named(config, content);
    json& token = config["added_tokens_decoder"][json_excerpt(id)];
    token["content"] = content;
    token["special"] = special;
  }
}

}  // namespace stagecraft::detail::tokenizing
