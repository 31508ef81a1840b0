// Three answers are written side by side, and the model picks one. The program branches on that, so it runs
// interpreted.
#include <exception>
#include <iostream>
#include <string>

#include "stagecraft/program/model_backend.hpp"
#include "stagecraft/program/program.hpp"
#include "stagecraft/stagecraft.hpp"

int main(int argc, char** argv) try {
  using namespace stagecraft;
  auto llm = load(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct");
  model_backend backend(llm);

  const program best_of_three({"question"}, [](program_state& s) {
    auto writers = s.fork(3);
    program_pieces answers = "";
    for (int i = 0; i < 3; ++i) {
      writers[i] += user_turn(argument("question")) + assistant_turn(gen("answer", {.max_tokens = 48}));
      answers = answers + fmt::format("\nAnswer {}: ", i + 1) + writers[i].variable("answer");
    }
    s += user_turn(argument("question") + answers + "\nWhich answer is best?");
    s += assistant_turn("The best is answer " + select("best", {"1", "2", "3"}));
    s += user_turn("Repeat it.") + assistant_turn(writers[std::stoi(s["best"]) - 1].variable("answer"));
  });

  const program_result result =
      best_of_three.run(backend, {{"question", "Why is the sky blue?"}}, {.temperature = 0.7F});
  std::cout << "Answer " << result["best"] << ": " << result.messages().back().content << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
