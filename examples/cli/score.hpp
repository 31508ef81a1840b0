#pragma once

#include <iostream>
#include <string>

#include "model_flags.hpp"

namespace cli {

struct score_command {
  model_flags model;
  bool as_json = false;

  explicit score_command(CLI::App& app) {
    CLI::App& command = *app.add_subcommand("score", "Find how likely the text on stdin is");
    model.add_model(command);
    command.add_flag("--json", as_json, "Print the ids and each token's log-probability too, as JSON");
    model.add_running(command);
    model.add_parallel(command);
    command.callback([this] { run(); });
  }

  void run() const {
    const std::string text = read_all(std::cin, "stdin");
    const auto [ids, logprobs, perplexity] = model.load().score(text);
    if (as_json)
      return print(json{{"token_ids", ids}, {"logprobs", logprobs}, {"perplexity", perplexity}}.dump() +
                   '\n');
    print(fmt::format("perplexity {:.4f} over {} tokens\n", perplexity, logprobs.size()));
  }
};

}  // namespace cli
