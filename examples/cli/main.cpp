#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <new>

#include "bench.hpp"
#include "chat.hpp"
#include "check.hpp"
#include "generate.hpp"
#include "inspect.hpp"
#include "score.hpp"
#include "serve.hpp"
#include "specialize.hpp"
#include "tokenize.hpp"

int main(int argc, char** argv) try {
  CLI::App app("Runs language models", "stagecraft");
  app.require_subcommand(1);
  cli::generate_command generate(app);
  cli::score_command score(app);
  cli::tokenize_command tokenize(app);
  cli::inspect_command inspect(app);
  cli::check_command check(app);
  cli::specialize_command specialize(app);
  cli::chat_command chat(app);
  cli::serve_command serve(app);
  cli::bench_command bench(app);
  CLI11_PARSE(app, argc, argv);
} catch (const cli::rank_finished&) {
  return 0;
} catch (const std::bad_alloc&) {
  std::cerr << "stagecraft: out of memory\n";
  return 1;
} catch (const std::exception& problem) {
  std::cerr << "stagecraft: " << problem.what() << '\n';
  return 1;
}
