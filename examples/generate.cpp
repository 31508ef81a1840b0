// Streams a completion. Usage: example_generate [FOLDER_OR_NAME]
#include <exception>
#include <iostream>
#include <string_view>

#include "stagecraft/stagecraft.hpp"

int main(int argc, char** argv) try {
  auto llm = stagecraft::load(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct");
  llm.generate("The capital of France is",
               {.max_tokens = 32, .on_text = [](std::string_view text) { std::cout << text << std::flush; }});
  std::cout << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
