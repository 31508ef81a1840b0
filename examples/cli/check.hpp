#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "model_flags.hpp"
#include "stagecraft/api/check.hpp"

namespace cli {

struct check_command {
  model_flags model;
  std::string prompt = "A wrong number hides best among many right ones, so look at each of them in turn.";
  std::vector<std::string> keys{"output", "logits"};
  std::string save;
  std::string against;
  std::optional<double> tolerance;

  explicit check_command(CLI::App& app) {
    CLI::App& command =
        *app.add_subcommand("check", "Name the first operation that departs from its native twin");
    model.add_model(command);
    command.add_option("--prompt", prompt, "The text to run");
    command.add_option("--save", save, "Save the keys as safetensors instead")
        ->excludes(command.add_option("--against", against, "Compare with this safetensors dump instead"));
    command.add_option("--keys", keys, "Those to save or compare")->delimiter(',')->capture_default_str();
    command.add_option("--tolerance", tolerance, "The relative error of a row that departs")
        ->check(CLI::NonNegativeNumber);
    model.add_running(command);
    command.callback([this] { run(); });
  }

  void run() {
    const bool dumps = !save.empty() || !against.empty();
    if (dumps) model.options.taps = keys;
    stagecraft::language_model llm = model.load();
    const std::vector<stagecraft::token_id> ids = llm.encode(prompt);
    if (!dumps) {
      model.options = {.backend = stagecraft::backend_choice::native,
                       .max_context = std::clamp(static_cast<int>(ids.size()), 1, llm.info().max_context),
                       .max_sequences = 1,
                       .max_batch_tokens = 64,
                       .threads = model.options.threads,
                       .load_tokenizer = false,
                       .adapter = model.options.adapter,
                       .quantize = model.options.quantize};
      return report(check_against_twin(*std::move(llm).take_model(), *model.load().take_model(), ids));
    }
    std::vector<stagecraft::tap> taps;
    taps.reserve(keys.size());
    for (const std::string& key : keys) taps.push_back({key});
    const std::vector<stagecraft::tapped_key> tapped = llm.forward(ids, taps).keys;
    if (!against.empty())
      report(compare_keys(tapped, *stagecraft::open_safetensors(against), usual_tolerance(llm.info().type)));
    if (!save.empty()) save_keys(save, tapped);
  }

  void report(stagecraft::check_report result) const {
    result.tolerance = tolerance.value_or(result.tolerance);
    const auto describe = [](const stagecraft::key_error& key) {
      return fmt::format("{} writes \"{}\"{} with an error of {:.2g} at position {}", key.ops, key.key,
                         key.layer < 0 ? "" : fmt::format(" in layer {}", key.layer), key.error,
                         key.position);
    };
    if (const stagecraft::key_error* first = result.first_departure())
      stagecraft::fail("{}; the tolerance is {:.2g}", describe(*first), result.tolerance);
    print(fmt::format("all {} keys are within {:.2g}; at worst, {}\n", result.keys.size(), result.tolerance,
                      describe(std::ranges::max(result.keys, {}, &stagecraft::key_error::error))));
  }
};

}  // namespace cli
