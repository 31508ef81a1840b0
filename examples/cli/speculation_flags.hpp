#pragma once

#include <CLI/CLI.hpp>
#include <algorithm>
#include <optional>
#include <string>

#include "stagecraft/stagecraft.hpp"

namespace cli {

/// The flags that turn speculation on.
class speculation_flags {
 public:
  void add_to(CLI::App& command) {
    CLI::Option* lookup =
        command.add_flag("--draft-lookup", lookup_, "Speculate with n-grams of the prompt and the output");
    CLI::Option* small =
        command
            .add_option("--draft-model", model_, "Speculate with a smaller model that has the same tokens")
            ->excludes(lookup);
    command
        .add_option("--draft-cost", cost_, "Its step's time over the model's; by default their sizes' ratio")
        ->needs(small);
    command
        .add_option("--max-guesses", max_guesses_,
                    fmt::format("The most for a sequence in one step; by default {}",
                                stagecraft::speculation_options{}.max_guesses))
        ->check(CLI::Range(1, stagecraft::speculation_options::most_guesses));
  }

  [[nodiscard]] bool is_on() const { return lookup_ || model_; }
  [[nodiscard]] bool has_draft_model() const { return model_.has_value(); }

  /// A draft model runs where the model does, with its own context.
  [[nodiscard]] stagecraft::speculation_options options_beside(const stagecraft::load_options& target) const {
    stagecraft::require(is_on() || !max_guesses_, "--max-guesses needs --draft-lookup or --draft-model");
    stagecraft::speculation_options made;
    made.max_guesses = max_guesses_.value_or(made.max_guesses);
    if (lookup_) made.drafts = stagecraft::ngram_lookup();
    if (!model_) return made;
    stagecraft::load_options own = target;
    own.adapter.clear();
    own.ranges = nullptr;
    own.max_context = 0;
    own.max_sequences = std::min(own.max_sequences, made.max_step_tokens);
    made.drafts =
        stagecraft::draft_model([name = *model_, own] { return stagecraft::load(name, own); }, cost_);
    return made;
  }

 private:
  bool lookup_ = false;
  std::optional<std::string> model_;
  std::optional<double> cost_;
  std::optional<int> max_guesses_;
};

}  // namespace cli
