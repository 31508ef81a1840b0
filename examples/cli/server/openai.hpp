#pragma once

#include <memory>
#include <string>

#include "http.hpp"

namespace stagecraft {
class language_model;
}  // namespace stagecraft

namespace cli {

/// The OpenAI API over a model that has a background loop and outlives it. An empty key lets anyone in.
std::unique_ptr<http_service> make_openai_service(stagecraft::language_model& llm, std::string model_name,
                                                  std::string api_key);

}  // namespace cli
