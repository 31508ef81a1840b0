#pragma once

#include <iostream>
#include <string>

#include "model_flags.hpp"
#include "stagecraft/text/chat_template.hpp"

namespace cli {

struct tokenize_command {
  model_flags model;
  bool chat = false;

  explicit tokenize_command(CLI::App& app) {
    CLI::App& command =
        *app.add_subcommand("tokenize", "Print the ids of the text on stdin; needs no weights");
    model.add_model(command);
    command.add_flag("--chat", chat, "Read a JSON array of messages, and add the generation prompt");
    command.callback([this] { run(); });
  }

  void run() const {
    const auto folder = model.folder(stagecraft::hub_files::tokenizer);
    const auto vocabulary = stagecraft::tokenizer::from_folder(folder);
    const std::string input = read_all(std::cin, "stdin");
    const auto ids =
        chat ? stagecraft::chat_template::from_folder(folder).encode(vocabulary, json::parse(input))
             : vocabulary.encode(input);
    print(fmt::format("[{}]\n", fmt::join(ids, ",")));
  }
};

}  // namespace cli
