// Decodes random weights with the built-in activation and with a user's, in turns. Compiled by nvcc, it runs
// on the GPU.
#include <algorithm>
#include <chrono>
#include <exception>
#include <iostream>
#include <vector>

#include "cli/shapes.hpp"
#include "guides/own_activation.hpp"
#include "stagecraft/api/load.hpp"

using namespace stagecraft;

int main(int argc, char** argv) try {
  const config file =
      config::from_text(cli::shapes().at(argc > 1 ? argv[1] : "smollm2-135m").dump(), "shape");
  const load_options options{.max_context = 256, .engine = {.background = false}};
  std::vector<language_model> models;
  models.push_back(load_random<llama>(file, options));
  models.push_back(load_random<guide::hard_swish_llama>(file, options));
  const int tokens = models.front().info().backend == stagecraft::cuda::name ? 32 : 4;
  std::vector<double> ratios(201);
  for (double& ratio : ratios) {
    // Each goes first as often as it goes last.
    double seconds[2] = {};
    for (const int which : std::vector{0, 1, 1, 0}) {
      const auto start = std::chrono::steady_clock::now();
      models[which].generate(std::vector<token_id>{1}, {.max_tokens = tokens, .ignore_eos = true});
      seconds[which] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    ratio = seconds[1] / seconds[0];
  }
  std::ranges::sort(ratios);
  std::cout << fmt::format(
      "{}: a user's activation takes {:.3f} of the built-in one's time (quartiles {:.3f}, {:.3f})\n",
      models.front().info().backend, ratios[100], ratios[50], ratios[150]);
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
