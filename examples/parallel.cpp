// Completes text on all the ranks. Usage: mpirun -n 2 example_parallel [FOLDER_OR_NAME]
#include <exception>
#include <iostream>
#include <memory>

#include "stagecraft/api/parallel.hpp"
#include "stagecraft/parallel/mpi_transport.hpp"

int main(int argc, char** argv) try {
  const char* name = argc > 1 ? argv[1] : "openai-community/gpt2";
  const auto ranks = std::make_shared<stagecraft::mpi_transport>();
  auto llm = stagecraft::load_parallel(name, {.ranks = ranks, .tensor = ranks->size()});
  if (llm) std::cout << llm->generate("The capital of France is", {.max_tokens = 32}).text << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
