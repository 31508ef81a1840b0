#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "stagecraft/engine/job.hpp"
#include "stagecraft/engine/speculator.hpp"

namespace stagecraft {

struct engine_stats {
  int requests = 0;  ///< That have not ended.
  int running = 0;   ///< Sequences that hold pages.
  int waiting = 0;   ///< Sequences that do not.
  int used_pages = 0;
  int cached_pages = 0;  ///< That no sequence uses, and a prefix may still be found in.
  std::uint64_t steps = 0;
  std::uint64_t computed_tokens = 0;
  std::uint64_t preemptions = 0;
  speculation_counts speculation = {};
};

/// Runs jobs on a model, for one thread at a time. It plans a step while the one before runs, on the guess
/// that no sequence ends there; a token made past an end is dropped. A format's mask needs the token before,
/// so it follows its step to the model.
class runner {
 public:
  /// Without `guesser` there is no speculation.
  runner(std::unique_ptr<model> source, bool prefix_caching, std::unique_ptr<speculator> guesser)
      : model_(std::move(source)),
        queue_(model_->info().limits, prefix_caching, model_->info().rewinds, model_->info().stages > 1),
        guesser_(std::move(guesser)) {}

  [[nodiscard]] bool is_idle() const { return jobs_.empty() && flights_.empty(); }

  [[nodiscard]] engine_stats stats() const {
    return {0,
            queue_.running(),
            queue_.waiting(),
            model_->info().limits.pages - queue_.pool().available(),
            queue_.pool().cached(),
            steps_,
            computed_tokens_,
            queue_.preemptions(),
            guesser_ ? guesser_->counts() : speculation_counts{}};
  }

  void add(std::unique_ptr<job> added) {
    job& own = *(jobs_[added->serial] = std::move(added));
    if (const auto deadline = own.options().deadline) deadlines_.emplace(*deadline, own.serial);
    guarded(own, [&] { own.start(queue_); });
  }

  /// Does nothing if the job has ended.
  void abort(std::uint64_t serial, const std::exception_ptr& failure = {}, bool timed_out = false) {
    const auto found = jobs_.find(serial);
    if (found != jobs_.end())
      guarded(*found->second, [&] { found->second->cancel(queue_, failure, timed_out); });
  }

  void abort_all(const std::exception_ptr& failure) {
    while (!jobs_.empty()) abort(jobs_.begin()->first, failure);
  }

  /// The jobs that have ended since the last call, for the caller to close.
  std::vector<std::unique_ptr<job>> take_ended() { return std::exchange(ended_, {}); }

  /// Fills the model's queue, and takes the results of its oldest step. An exception means that the model
  /// failed.
  void step() {
    const auto now = std::chrono::steady_clock::now();
    while (!deadlines_.empty() && deadlines_.begin()->first <= now)
      abort(deadlines_.begin()->second, {}, true);
    bool drains = false;
    while (!drains && std::ssize(flights_) < model_->info().queue_depth && submit(drains)) {
    }
    if (model_->info().queue_depth > 1 && !flights_.empty() && (drains || !masks_.empty())) prepare();
    drained_ = drains;
    if (!flights_.empty()) collect();
    while (drains && !flights_.empty()) collect();
    for (const auto& [owner, part] : std::exchange(traces_, {}))
      guarded(*owner, [&, &owner = owner, &part = part] { owner->trace(*model_, part, queue_); });
    if (guesser_) guesser_->forget_ended();
  }

  /// Waits for the queued steps, and gives the model up.
  std::unique_ptr<model> release() {
    while (!flights_.empty()) collect();
    return std::move(model_);
  }

 private:
  /// A strand's outputs in a queued step.
  struct outputs {
    std::shared_ptr<strand> of;
    int first_position;
    int count;
    bool late_mask;
    int guesses;
  };

  /// False if there was nothing to run. Sets `drains` if no step may follow before this one is taken.
  bool submit(bool& drains) {
    const step_plan& plan = queue_.plan(flights_.empty(), drained_ ? 1 : model_->info().stages);
    for (const auto& [from, to] : plan.copies) model_->copy_page(from, to);
    if (guesser_) guesser_->add_guesses(plan, queue_);
    chunks_.clear();
    std::vector<outputs> flight;
    for (const scheduled& part : plan.parts) {
      auto& of = static_cast<strand&>(*part.owner);
      const job::pace pace = part.outputs > 0 ? of.owner->needs() : job::pace::queued;
      const auto size = static_cast<int>(part.ids.size());
      drains = drains || pace != job::pace::queued || part.guesses > 0;
      computed_tokens_ += size;
      if (pace == job::pace::traced) {
        traces_.emplace_back(of.owner, of.owner->describe(part));
        continue;
      }
      chunks_.push_back(of.owner->describe(part));
      if (part.outputs > 0)
        flight.push_back({of.shared_from_this(), part.start + size - part.outputs, part.outputs,
                          chunks_.back().late_mask, part.guesses});
    }
    if (chunks_.empty()) return false;
    model_->submit(chunks_);
    flights_.push_back(std::move(flight));
    ++steps_;
    if (flights_.size() == 1) give_masks();
    return true;
  }

  /// To the oldest step, whose strands now have all their tokens.
  void give_masks() {
    masks_.clear();
    for (const outputs& part : flights_.front()) {
      if (part.late_mask)
        masks_.push_back(part.of->owner != nullptr ? part.of->owner->mask_of(*part.of) : nullptr);
    }
    if (!masks_.empty()) model_->draw(masks_);
  }

  /// Uses the start of a step that runs on a device. No result depends on how far it gets.
  void prepare() {
    const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    for (bool more = true; std::exchange(more, false);) {
      for (const outputs& part : flights_.front()) {
        if (std::chrono::steady_clock::now() > until) return;
        if (part.of->owner != nullptr && part.of->owner->prepare(*part.of)) more = true;
      }
    }
  }

  void collect() {
    const std::vector<outputs> flight = std::move(flights_.front());
    flights_.pop_front();
    const std::vector<output_result> results = model_->wait();
    int row = 0;
    for (const outputs& part : flight) {
      int taken = 0;
      for (; taken < part.count && part.of->owner != nullptr; ++taken) {
        if (part.guesses > 0 && taken > 0 && !scheduler::keep_guess(*part.of, taken - 1)) break;
        job& owner = *part.of->owner;
        guarded(owner, [&] {
          owner.take(*part.of, part.first_position + taken, {*model_, row + taken, results[row + taken]},
                     queue_);
        });
      }
      if (part.guesses > 0 && taken > 0) guesser_->record(*part.of, part.guesses, taken - 1);
      row += part.count;
    }
    if (!flights_.empty()) give_masks();
  }

  void guarded(job& of, const auto& work) {
    try {
      work();
    } catch (...) {
      of.cancel(queue_, std::current_exception());
    }
    if (!of.is_over()) return;
    if (const auto deadline = of.options().deadline) deadlines_.erase({*deadline, of.serial});
    ended_.push_back(std::move(jobs_.extract(of.serial).mapped()));
  }

  std::unique_ptr<model> model_;
  scheduler queue_;
  std::unique_ptr<speculator> guesser_;
  std::map<std::uint64_t, std::unique_ptr<job>> jobs_;
  std::set<std::pair<std::chrono::steady_clock::time_point, std::uint64_t>> deadlines_;
  std::vector<std::unique_ptr<job>> ended_;
  std::deque<std::vector<outputs>> flights_;
  std::vector<chunk> chunks_;
  std::vector<const std::uint32_t*> masks_;  ///< Of the oldest step.
  std::vector<std::pair<job*, chunk>> traces_;
  bool drained_ = false;  ///< While steps must run alone, micro-batches would only be smaller.
  std::uint64_t steps_ = 0;
  std::uint64_t computed_tokens_ = 0;
};

}  // namespace stagecraft
