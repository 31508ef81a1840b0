#pragma once

#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "model_flags.hpp"

namespace cli {

/// The prompts of a file with one {"prompt": ...} on each line. Blank lines are skipped.
inline std::vector<std::string> read_prompts(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::istringstream lines(read_all(file, path));
  std::vector<std::string> prompts;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    const auto entry = stagecraft::config::from_text(line, fmt::format("{}, line {}", path, number));
    for (const char* key : {"max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"}) {
      if (entry.has(key)) entry.reject(key, "none; the flags set it for all lines");
    }
    prompts.push_back(entry.get<std::string>("prompt"));
    if (prompts.back().empty()) entry.reject("prompt", "some text");
  }
  return prompts;
}

inline void print_json(const stagecraft::generation& result) {
  const json line{{"text", result.text},
                  {"token_ids", result.token_ids},
                  {"prompt_token_ids", result.prompt_token_ids},
                  {"finish_reason", name_of(result.finish)}};
  print(line.dump() + '\n');
}

struct generate_command {
  model_flags model;
  stagecraft::generate_options options{.max_tokens = 128};
  std::string prompt;
  std::string prompts_file;
  bool as_json = false;

  explicit generate_command(CLI::App& app) {
    CLI::App& command = *app.add_subcommand("generate", "Complete text");
    model.add_model(command);
    CLI::App* input = command.add_option_group("input");
    input->add_option("--prompt", prompt, "The text to continue");
    input
        ->add_option("--prompts", prompts_file,
                     R"(A file with one {"prompt": ...} a line; prints one JSON result a line)")
        ->check(CLI::ExistingFile);
    input->require_option(1);
    command.add_option("--max-tokens", options.max_tokens, "The most tokens to make")->capture_default_str();
    command.add_option("--temperature", options.temperature, "0 is greedy")->capture_default_str();
    command.add_option("--top-k", options.top_k, "Sample from the k likeliest tokens; 0 is off")
        ->capture_default_str();
    command.add_option("--top-p", options.top_p, "Sample from the fewest tokens with this much probability")
        ->capture_default_str();
    command.add_option("--min-p", options.min_p, "Drop tokens below this fraction of the best probability")
        ->capture_default_str();
    command.add_option("--seed", options.seed, "Makes sampling repeatable");
    command.add_flag("--ignore-eos", options.ignore_eos, "Go on past end tokens");
    command.add_flag("--json", as_json, "Print the text, the ids and the finish reason as JSON");
    model.add_running(command);
    command.callback([this] { prompts_file.empty() ? run_one() : run_file(); });
  }

  void run_one() {
    if (as_json) return print_json(model.load().generate(prompt, options));
    options.on_text = print;
    model.load().generate(prompt, options);
    print("\n");
  }

  void run_file() const {
    const std::vector<std::string> texts = read_prompts(prompts_file);
    stagecraft::language_model llm = model.load();
    std::vector<std::vector<stagecraft::token_id>> prompts;
    prompts.reserve(texts.size());
    for (const std::string& text : texts) prompts.push_back(llm.encode(text));
    for (const stagecraft::generation& result : llm.generate_batch(prompts, options)) print_json(result);
  }
};

}  // namespace cli
