#pragma once

#include <cstddef>
#include <exception>
#include <fstream>
#include <map>
#include <optional>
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
    stagecraft::require(!line.starts_with('['),
                        R"({}, line {} starts an array; write one {{"prompt": ...}} a line)", path, number);
    const auto entry = stagecraft::config::from_text(line, fmt::format("{}, line {}", path, number));
    for (const char* key : {"max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "n",
                            "logprobs", "repetition_penalty", "frequency_penalty", "presence_penalty"}) {
      if (entry.has(key)) entry.reject(key, "none; the flags set it for all lines");
    }
    prompts.push_back(entry.get<std::string>("prompt"));
    if (prompts.back().empty()) entry.reject("prompt", "some text");
  }
  return prompts;
}

inline json json_of(const stagecraft::completion& sample) {
  json object{
      {"text", sample.text}, {"token_ids", sample.token_ids}, {"finish_reason", name_of(sample.finish)}};
  for (const stagecraft::scored_token& token : sample.logprobs) {
    json top = json::array();
    for (const auto& [id, logprob] : token.top) top.push_back({{"token_id", id}, {"logprob", logprob}});
    object["logprobs"].push_back({{"logprob", token.logprob}, {"top", top}});
  }
  return object;
}

inline std::string json_line(const stagecraft::generation& result) {
  json line = json_of(result);
  line["prompt_token_ids"] = result.prompt_token_ids;
  for (const stagecraft::completion& sample : result.samples) {
    if (result.samples.size() > 1) line["samples"].push_back(json_of(sample));
  }
  return line.dump() + '\n';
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
    command.add_option("--repetition-penalty", options.repetition_penalty)->capture_default_str();
    command.add_option("--frequency-penalty", options.frequency_penalty)->capture_default_str();
    command.add_option("--presence-penalty", options.presence_penalty)->capture_default_str();
    command.add_option("--stop", options.stop, "Ends the text where this appears; may be repeated");
    command.add_option("--min-tokens", options.min_tokens, "Nothing ends the text before this many");
    command.add_option("-n", options.n, "How many samples, or beams, to give; implies --json");
    command.add_option("--beam-width", options.beam_width, "Search with this many beams");
    command.add_option("--logprobs", options.logprobs,
                       "Score each token, and list this many likeliest; implies --json");
    command.add_option("--max-sequences", model.options.max_sequences, "The most that run together")
        ->capture_default_str();
    command.add_flag("--ignore-eos", options.ignore_eos, "Go on past end tokens");
    command.add_flag("--json", as_json, "Print the text, the ids and the finish reason as JSON");
    model.add_running(command);
    model.add_parallel(command);
    model.add_speculation(command);
    command.callback([this] { prompts_file.empty() ? run_one() : run_file(); });
  }

  void run_one() {
    if (as_json || options.n > 1 || options.logprobs)
      return print(json_line(model.load().generate(prompt, options)));
    options.on_text = print;
    model.load().generate(prompt, options);
    print("\n");
  }

  /// Each line is printed as soon as those before it have been. A prompt that fails gets a line with its
  /// error.
  void run_file() {
    // Only rank 0 comes back from loading, and needs the file. A lone process finds its faults first.
    std::optional<stagecraft::language_model> llm;
    if (model.is_parallel()) llm.emplace(model.load());
    const std::vector<std::string> prompts = read_prompts(prompts_file);
    if (prompts.empty()) model.options.events.warn(prompts_file + " has no prompts");
    if (!llm) llm.emplace(model.load());
    std::map<std::size_t, std::string> early;
    std::size_t printed = 0;
    progress_bar bar;
    bar.draw("generating", 0, prompts.size());
    options.on_finish = [&](std::size_t index, const stagecraft::generation& result,
                            const std::exception_ptr& failure) {
      try {
        if (failure) std::rethrow_exception(failure);
        early[index] = json_line(result);
      } catch (const stagecraft::error& problem) {
        early[index] = json{{"error", problem.what()}}.dump() + '\n';
      }
      for (; early.contains(printed); ++printed) print(early.extract(printed).mapped());
      bar.draw("generating", printed + early.size(), prompts.size());
    };
    llm->generate_batch(prompts, options);
  }
};

}  // namespace cli
