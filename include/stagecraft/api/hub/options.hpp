#pragma once

#include <cstdint>
#include <string>

#include "stagecraft/core/observer.hpp"

namespace stagecraft {

/// How much of a model to fetch. Each choice includes those before it.
enum class hub_files : std::uint8_t {
  config,     ///< config.json, and quantize_config.json if it exists
  tokenizer,  ///< the tokenizer's files, and the chat templates that exist
  all,        ///< the weights, and generation_config.json if it exists
};

struct download_options {
  std::string revision = "main";  ///< A branch, a tag or a commit hash.
  hub_files files = hub_files::all;
  observer events = {};
};

}  // namespace stagecraft
