#pragma once

#include <string>
#include <vector>

#include "stagecraft/engine/request.hpp"

namespace cli {

/// A request to either of the completion endpoints, checked and tokenized.
struct api_call {
  bool is_chat = false;
  std::vector<std::vector<stagecraft::token_id>> prompts = {};
  stagecraft::generate_options options = {.temperature = 1};
  bool streams = false;
  bool streams_usage = false;
  std::vector<std::string> echoes = {};  ///< The text of each prompt, if it is to be given back.
  std::vector<std::string> tools = {};   ///< That the reply may call.
  bool allows_several_calls = true;
  bool starts_reasoning = false;
};

}  // namespace cli
