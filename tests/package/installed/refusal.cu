#include "refusal.hpp"

std::string nvcc_refusal(const std::string& folder) { return refusal(folder); }

std::string nvcc_complete(const std::string& folder, const std::string& prompt) {
  auto llm = stagecraft::load_folder<stagecraft::llama, tiny_shape>(
      folder, {.backend = stagecraft::backend_choice::cpu});
  return llm.generate(prompt, {.max_tokens = 12}).text;
}
