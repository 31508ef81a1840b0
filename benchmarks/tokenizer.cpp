// Usage: tokenizer FOLDER TEXT_FILE
// Times loading and encoding on one thread, in CPU time. tokenizer.py times the `tokenizers` package in the
// same way.

#include "stagecraft/text/tokenizer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <ctime>
#include <limits>
#include <random>
#include <string>

#include "stagecraft/checkpoint/input_file.hpp"

namespace {

template <class Work>
double best_seconds(const Work& work) {
  double best = std::numeric_limits<double>::infinity();
  for (int run = 0; run < 5; ++run) {
    const std::clock_t start = std::clock();
    work();
    best = std::min(best, static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return best;
}

void time_encoding(const stagecraft::tokenizer& subject, const char* label, const std::string& text) {
  std::size_t tokens = 0;
  const double seconds = best_seconds([&] { tokens = subject.encode(text).size(); });
  const double megabytes = static_cast<double>(text.size()) / 1e6;
  fmt::print("{}: {:.1f} MB, {} tokens, {:.1f} MB/s\n", label, megabytes, tokens, megabytes / seconds);
}

std::string one_word(std::size_t size) {
  std::mt19937 random(0);
  std::string word(size, 'a');
  for (char& letter : word) letter = static_cast<char>('a' + random() % 26);
  return word;
}

}  // namespace

int main(int argc, char** argv) try {
  stagecraft::require(argc == 3, "usage: {} FOLDER TEXT_FILE", argv[0]);
  fmt::print("load: {:.0f} ms\n", 1e3 * best_seconds([&] { stagecraft::tokenizer::from_folder(argv[1]); }));
  const auto subject = stagecraft::tokenizer::from_folder(argv[1]);
  const stagecraft::detail::input_file file(argv[2]);
  time_encoding(subject, "text", file.read_text(0, file.size_bytes()));
  for (const std::size_t size : {1'000'000U, 10'000'000U}) time_encoding(subject, "one word", one_word(size));
} catch (const stagecraft::error& problem) {
  fmt::print(stderr, "{}\n", problem.what());
  return 1;
}
