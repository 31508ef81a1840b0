#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "stagecraft/engine/guess_budget.hpp"
#include "stagecraft/engine/job.hpp"
#include "stagecraft/engine/load_options.hpp"

namespace stagecraft {

struct speculation_counts {
  std::uint64_t drafted_tokens = 0;   ///< Guesses that the model has checked.
  std::uint64_t accepted_tokens = 0;  ///< Of those, the ones that saved their sequence a step.
  std::uint64_t failures = 0;         ///< Times that the drafter threw, so that a step had no guesses.
};

/// Asks a drafter for as many guesses as are likely to pay, and adds them to a planned step.
class speculator {
 public:
  /// Null if speculation is off, or the model cannot take back a wrong guess.
  static std::unique_ptr<speculator> make(const speculation_options& options, const model_info& info,
                                          const token_speller& spell) {
    if (!options.drafts) return nullptr;
    require_between("max_guesses", options.max_guesses, 1, speculation_options::most_guesses);
    require_between("max_step_tokens", options.max_step_tokens, 2, 1 << 16);
    require(options.token_cost >= 0 && options.token_cost <= 1, "token_cost is {}; it must be from 0 to 1",
            options.token_cost);
    if (!info.rewinds) return nullptr;
    return std::make_unique<speculator>(options.drafts(info, spell), options, info.vocab_size);
  }

  speculator(std::unique_ptr<drafter> source, speculation_options options, int vocabulary)
      : drafter_(std::move(source)), options_(std::move(options)), vocabulary_(vocabulary) {
    require(drafter_ != nullptr, "speculation: drafts made no drafter");
    drafter_cost_ = drafter_->cost();
  }

  [[nodiscard]] const speculation_counts& counts() const { return counts_; }

  void add_guesses(const step_plan& plan, scheduler& queue) {
    int tokens = 0;
    for (const scheduled& part : plan.parts) tokens += static_cast<int>(part.ids.size());
    if (tokens >= options_.max_step_tokens) return;
    list_drafts(plan, queue, tokens);
    if (drafts_.empty()) return;
    try {
      drafter_->propose(drafts_);
    } catch (...) {
      ++counts_.failures;
      for (const asked& one : asked_) one.budget->record(1, 0);
      return;
    }
    for (std::size_t i = 0; i < asked_.size(); ++i) {
      const std::span<const token_id> guesses = usable(drafts_[i].guesses, asked_[i], queue);
      if (!guesses.empty()) queue.add_guesses(asked_[i].part, guesses);
    }
  }

  void record(const strand& of, int guesses, int kept) {
    counts_.drafted_tokens += guesses;
    counts_.accepted_tokens += kept;
    followed_.at(&of).budget.record(guesses, kept);
  }

  void forget_ended() {
    std::erase_if(followed_, [this](const auto& entry) {
      const bool has_ended = entry.first->owner == nullptr;
      if (has_ended) drafter_->forget(entry.second.number);
      return has_ended;
    });
  }

 private:
  struct followed {
    std::shared_ptr<strand> alive;  ///< So that no other takes its address.
    std::uint64_t number = 0;
    guess_budget budget;
  };

  /// The engine's side of a draft.
  struct asked {
    int part;
    int count;
    /// 1 if the part's own token is still being drawn. The drafter guesses that too, and the guess is
    /// dropped.
    int unseen;
    guess_budget* budget;
  };

  followed& follow(strand& of) {
    followed& found = followed_[&of];
    if (!found.alive) found = {of.shared_from_this(), ++numbers_, {}};
    return found;
  }

  void list_drafts(const step_plan& plan, const scheduler& queue, int tokens) {
    drafts_.clear();
    asked_.clear();
    const auto parts = static_cast<int>(plan.parts.size());
    // If every sequence takes a guess, the step grows by this share. It nears 1 as the batch grows.
    const double cost = parts * options_.token_cost / (1 + ((tokens - 1) * options_.token_cost));
    int left = options_.max_step_tokens - tokens;
    for (int index = 0; index < parts; ++index) {
      const scheduled& part = plan.parts[index];
      auto& of = static_cast<strand&>(*part.owner);
      const int room =
          std::min({queue.room_for_guesses(index), options_.max_guesses, ceil_div(left, parts - index)});
      if (room == 0) continue;
      draft wanted = of.owner->describe_draft(of, part.start);
      if (wanted.most == 0) continue;
      followed& own = follow(of);
      const int count = own.budget.choose(std::min(room, wanted.most), cost + drafter_cost_);
      if (count == 0) continue;
      left -= count;
      asked_.push_back({index, count, part.start + 1 - static_cast<int>(of.tokens.size()), &own.budget});
      wanted.sequence = own.number;
      wanted.pages = part.pages;
      wanted.most = count + asked_.back().unseen;
      drafts_.push_back(std::move(wanted));
    }
  }

  /// Those that were asked for and still have room, up to the first that is no token.
  [[nodiscard]] std::span<const token_id> usable(std::span<const token_id> guesses, const asked& one,
                                                 const scheduler& queue) const {
    const auto is_unknown = [this](token_id id) { return id < 0 || id >= vocabulary_; };
    const auto known = static_cast<int>(std::ranges::find_if(guesses, is_unknown) - guesses.begin());
    if (known <= one.unseen) return {};
    return guesses.subspan(one.unseen,
                           std::min({known - one.unseen, one.count, queue.room_for_guesses(one.part)}));
  }

  std::unique_ptr<drafter> drafter_;
  speculation_options options_;
  int vocabulary_;
  double drafter_cost_ = 0;
  std::map<const strand*, followed> followed_;
  std::uint64_t numbers_ = 0;
  std::vector<draft> drafts_;
  std::vector<asked> asked_;
  speculation_counts counts_;
};

}  // namespace stagecraft
