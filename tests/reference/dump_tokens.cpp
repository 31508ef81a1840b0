// Usage: dump_tokens FOLDER
// For each line of stdin, a JSON string, prints a JSON pair: its ids, and the text that they decode to.

#include <iostream>
#include <string>

#include "stagecraft/text/tokenizer.hpp"

int main(int argc, char** argv) try {
  stagecraft::require(argc == 2, "usage: {} FOLDER", argv[0]);
  const auto subject = stagecraft::tokenizer::from_folder(argv[1]);
  for (std::string line; std::getline(std::cin, line);) {
    const auto ids = subject.encode(nlohmann::json::parse(line).get<std::string>(), false);
    std::cout << nlohmann::json::array({ids, subject.decode(ids, false)}) << '\n';
  }
} catch (const stagecraft::error& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
