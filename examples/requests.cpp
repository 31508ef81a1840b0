// Many requests at once on one model: a batch, a stream, a callback and a future.
#include <chrono>
#include <exception>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/stagecraft.hpp"

int main(int argc, char** argv) try {
  auto llm = stagecraft::load(argc > 1 ? argv[1] : "HuggingFaceTB/SmolLM2-135M-Instruct");

  const std::vector<std::string> prompts{"The capital of France is", "Two and two make"};
  for (const auto& result : llm.generate_batch(prompts, {.stop = {"."}})) std::cout << result.text << '\n';

  auto story = llm.submit("Once upon a time", {.max_tokens = 64, .temperature = 0.8F});
  auto beams = llm.submit("The best way to learn is", {.n = 2, .beam_width = 4}).future();
  std::string poem;
  auto timed =
      llm.submit("Roses are red,", {.max_tokens = 1000,
                                    .on_text = [&](std::string_view text) { poem += text; },
                                    .deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1)});

  while (const auto news = story.next()) std::cout << news->text << std::flush;
  for (const auto& beam : beams.get().samples) std::cout << '\n' << beam.score << ':' << beam.text;
  timed.get();  // No callback runs after this.
  std::cout << '\n' << poem << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
