// One compiled program over a batch. The examples that its inputs share are computed once.
#include <exception>
#include <iostream>
#include <vector>

#include "stagecraft/program/model_backend.hpp"
#include "stagecraft/program/program.hpp"
#include "stagecraft/stagecraft.hpp"

int main(int argc, char** argv) try {
  using namespace stagecraft;
  auto llm = load(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct");
  model_backend backend(llm);

  const program capital({"country"}, [](program_state& s) {
    s += "Q: What is the capital of France?\nA: Paris\n\nQ: What is the capital of Peru?\nA: Lima\n\n";
    s += "Q: What is the capital of " + argument("country") + "?\nA:" + gen("city", {.stop = {{"\n"}}});
  });
  const compiled_program compiled = capital.compile(backend);
  std::cout << compiled.graph().to_string();

  const std::vector<program_arguments> batch{
      {{"country", "Japan"}}, {{"country", "Italy"}}, {{"country", "Egypt"}}};
  for (const program_result& result : compiled.run_batch(batch, {.max_tokens = 8, .temperature = 0}))
    std::cout << result["city"] << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
