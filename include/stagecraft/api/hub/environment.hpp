#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <string>
#include <string_view>
#include <system_error>

#include "stagecraft/api/hub/header_text.hpp"
#include "stagecraft/api/hub/names.hpp"
#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/core/require.hpp"

// The variables of huggingface_hub, read afresh for each download. An empty one counts as unset.
namespace stagecraft::detail {

/// The value of the first of `names` that is set.
inline std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return {};
}

inline bool flag_variable(std::initializer_list<const char*> names) {
  const std::string value = lowercased(variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

/// Replaces `$NAME` and `${NAME}`, as Python's `os.path.expandvars` does: one that is not set stays as it is.
inline std::string with_variables(std::string text) {
  for (std::size_t at = 0; (at = text.find('$', at)) != std::string::npos;) {
    const bool braced = text[at + 1] == '{';
    const std::size_t first = at + (braced ? 2 : 1);
    std::size_t end = first;
    while (is_word_character(text[end])) ++end;
    const char* value = std::getenv(text.substr(first, end - first).c_str());
    if (value == nullptr || (braced && text[end] != '}')) {
      at = end;
    } else {
      text.replace(at, end + (braced ? 1 : 0) - at, value);
      at += std::string_view(value).size();
    }
  }
  return text;
}

inline std::filesystem::path path_variable(std::initializer_list<const char*> names) {
  const std::string value = variable(names);
  return with_variables(value == "~" || value.starts_with("~/") ? variable({"HOME"}) + value.substr(1)
                                                                : value);
}

inline long timeout_variable(const char* name) {
  constexpr std::uint64_t default_seconds = 10;
  constexpr std::uint64_t max_seconds = 86'400;  // libcurl refuses timeouts of many days.
  const std::string value = variable({name});
  const auto seconds = parse_count(value.empty() ? "0" : value);
  require(seconds.has_value(), "{} is '{}'; expected a whole number of seconds", name, value);
  return static_cast<long>(*seconds == 0 ? default_seconds : std::min(*seconds, max_seconds));
}

/// Empty if there is no home folder to derive it from.
inline std::filesystem::path hub_home() {
  if (auto home = path_variable({"HF_HOME"}); !home.empty()) return home;
  if (const auto cache = path_variable({"XDG_CACHE_HOME"}); !cache.empty()) return cache / "huggingface";
  const auto user = path_variable({"HOME"});
  return user.empty() ? user : user / ".cache" / "huggingface";
}

inline std::filesystem::path hub_cache_folder() {
  if (auto cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}); !cache.empty()) return cache;
  require(!hub_home().empty(), "there is no folder for downloads: set HF_HOME, HF_HUB_CACHE or HOME");
  return hub_home() / "hub";
}

inline bool hub_is_offline() { return flag_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}); }

/// Has no slash at its end.
inline std::string hub_endpoint() {
  const std::string endpoint = variable({"HF_ENDPOINT"});
  return endpoint.empty() ? "https://huggingface.co" : std::string(trimmed(endpoint, "/ "));
}

/// Empty if the user has none.
inline std::string hub_token() {
  if (flag_variable({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return {};
  std::string origin = "HF_TOKEN";
  std::string token(trimmed(variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"})));
  if (token.empty()) {
    auto path = path_variable({"HF_TOKEN_PATH"});
    if (path.empty() && !hub_home().empty()) path = hub_home() / "token";
    std::error_code ignored;
    if (!std::filesystem::exists(path, ignored)) return {};
    const input_file file(path);
    origin = file.name();
    token = trimmed(file.read_text(0, file.size_bytes()));
  }
  require(std::all_of(token.begin(), token.end(), [](char byte) { return byte > ' ' && byte <= '~'; }),
          "the token in {} holds a space, a line break or a character outside ASCII", origin);
  return token;
}

}  // namespace stagecraft::detail
