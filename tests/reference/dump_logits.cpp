// Writes raw fp32 logits for compare.py: those of a prefill of the ids on stdin, then those of decoding them
// one by one. Usage: dump_logits FOLDER BACKEND OUTPUT
#include <exception>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "support/backends.hpp"
#include "support/stepwise.hpp"

int main(int argc, char** argv) try {
  using namespace stagecraft;
  require(argc == 4, "usage: dump_logits FOLDER BACKEND OUTPUT");
  load_options options = test::options_for(argv[2]);
  options.load_tokenizer = false;
  language_model llm = load_folder(argv[1], options);
  const std::vector<token_id> ids(std::istream_iterator<token_id>(std::cin), {});
  std::vector<float> logits = llm.logits(ids);
  const std::vector<float> decoded =
      test::stepwise_logits(*std::move(llm).take_model(), {ids}, [] { return 1; })[0];
  logits.insert(logits.end(), decoded.begin(), decoded.end());
  test::write_file(argv[3], {reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float)});
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
