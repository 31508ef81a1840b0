#include <string>

#include "stagecraft/stagecraft.hpp"

std::string complete(const std::string& folder, const std::string& prompt) {
  return stagecraft::load<stagecraft::llama>(folder).generate(prompt, {.max_tokens = 12}).text;
}
