#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/engine/page_pool.hpp"

namespace stagecraft {

/// One run of tokens. Its owner appends each drawn token, and keeps it in place while it is scheduled.
class token_sequence {
 public:
  std::vector<token_id> tokens;
  int planned_length = 0;   ///< How many tokens pass through the model at most.
  int next_output = 0;      ///< From this position on, every token gets its successor predicted.
  std::uint64_t rank = 0;   ///< The lowest goes first, and is the last to lose its pages.
  std::string cache_space;  ///< Pages are shared only within one.
  bool shares = true;
  bool outputs_apart = false;  ///< Even a single output gets a chunk of its own.
  /// Whether a step may feed it the token that the step before draws, which its owner has not yet seen.
  bool runs_ahead = true;

  /// How many tokens it found in the cache when it first ran.
  [[nodiscard]] int cached_tokens() const { return std::max(cached_tokens_, 0); }

 private:
  friend class scheduler;

  enum class place : std::uint8_t { none, waiting, running };

  place place_ = place::none;
  std::multimap<std::uint64_t, token_sequence*>::iterator in_queue_;
  std::vector<int> pages_;
  int computed_ = 0;         ///< The tokens of the steps planned so far.
  int last_start_ = 0;       ///< Of its part in the last step that it was in.
  int published_ = 0;        ///< The pages that have been offered for sharing.
  std::uint64_t chain_ = 0;  ///< The serial of the last of those.
  int cached_tokens_ = -1;
  std::uint64_t step_ = 0;         ///< The last that it was in.
  token_id drawn_ = 0;             ///< Stands for the token that this step draws.
  std::vector<token_id> guessed_;  ///< The ids of its last part with guesses.
};

/// A sequence's part of a step. The spans are valid until the scheduler or the sequence changes.
struct scheduled {
  token_sequence* owner = nullptr;
  std::span<const token_id> ids;
  int start = 0;
  std::span<const int> pages;
  int outputs = 0;
  int guesses = 0;  ///< How many of the last ids and outputs `add_guesses` gave it.
};

struct step_plan {
  std::vector<std::pair<int, int>> copies;  ///< From one page to another, before the step.
  std::vector<scheduled> parts;
};

/// Decides what runs in each step, and in which pages. Steps run in the order that they are planned, so a
/// page may change hands while one that uses it is still queued. Any sequence must fit the cache alone.
class scheduler {
 public:
  /// Only if the model `rewinds` can a sequence go on from the middle of another's page. In a `pipeline`,
  /// none runs ahead.
  scheduler(const batch_limits& limits, bool prefix_caching, bool rewinds = false, bool pipeline = false)
      : limits_(limits),
        prefix_caching_(prefix_caching),
        rewinds_(rewinds),
        pipeline_(pipeline),
        pool_(limits.pages) {}

  [[nodiscard]] const page_pool& pool() const { return pool_; }
  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] std::uint64_t preemptions() const { return preemptions_; }

  void add(token_sequence& added) {
    added.in_queue_ = waiting_.emplace(added.rank, &added);
    added.place_ = token_sequence::place::waiting;
  }

  /// Adds `copy`, which was copied from a sequence between two of its steps, and so has its pages.
  void add_copy(token_sequence& copy) {
    if (copy.place_ != token_sequence::place::running) return add(copy);
    for (const int page : copy.pages_) pool_.share(page);
    start(copy);
  }

  /// Does nothing if it has already left.
  void remove(token_sequence& leaving) {
    if (leaving.place_ == token_sequence::place::waiting) waiting_.erase(leaving.in_queue_);
    if (leaving.place_ == token_sequence::place::running) {
      publish(leaving);
      release(leaving);
      std::erase(running_, &leaving);
    }
    leaving.place_ = token_sequence::place::none;
  }

  /// Plans the next step: decoding sequences, then prompts under way, then new ones in order. `stalled` means
  /// that no result is on its way, so that waiting for one would not help. The step takes its part of the
  /// work of `micro_batches` that run side by side.
  const step_plan& plan(bool stalled, int micro_batches = 1) {
    ++step_;
    plan_.copies.clear();
    plan_.parts.clear();
    left_ = limits_;
    if (micro_batches > 1) {
      left_.sequences = ceil_div(std::min(running() + waiting(), limits_.sequences), micro_batches);
      left_.tokens = ceil_div(limits_.tokens, micro_batches);
    }
    entries_left_ = limits_.table_entries();
    for (std::size_t i = running_.size(); i-- > 0;) {
      if (running_[i]->computed_ == running_[i]->planned_length) remove(*running_[i]);
    }
    const std::uint64_t preemptions_before = preemptions_;
    for (const bool decodes : {true, false}) {
      for (std::size_t i = 0; i < running_.size(); ++i) {  // NOLINT(modernize-loop-convert): it shrinks
        token_sequence& next = *running_[i];
        const int count = next.step_ == step_ ? 0 : ready_tokens(next);
        if (count > 0 && (count == 1) == decodes && has_room() && reserve(next)) schedule(next, count);
      }
    }
    if (preemptions_ == preemptions_before) admit(false);
    // Sequences that wait for one another, as beams do, must not keep the pages that the last of them needs.
    while (stalled && plan_.parts.empty() && !waiting_.empty()) {
      admit(true);
      if (!plan_.parts.empty() || running_.empty()) break;
      preempt();
    }
    while (!prefix_caching_ && pool_.cached() > 0) pool_.evict();
    return plan_;
  }

  /// How many guesses the plan has room for after one of its parts. Only a sequence that decodes takes any.
  [[nodiscard]] int room_for_guesses(int index) const {
    const scheduled& part = plan_.parts[index];
    const token_sequence& of = *part.owner;
    if (part.ids.size() != 1 || part.outputs != 1 || of.computed_ < std::ssize(of.tokens)) return 0;
    const int pages = std::min(static_cast<int>(of.pages_.size()) + pool_.available(),
                               pages_for(of.computed_) + entries_left_);
    const int length = std::min(pages * limits_.page_tokens, of.planned_length);
    return std::min({left_.tokens, left_.outputs, scored_left(), length - of.computed_});
  }

  /// Lengthens a part by guesses that it has room for, each an output. They count for nothing, and so are
  /// never shared, until `keep_guess`. The step's results must be taken before another is planned.
  void add_guesses(int index, std::span<const token_id> guesses) {
    scheduled& part = plan_.parts[index];
    token_sequence& of = *part.owner;
    const auto count = static_cast<int>(guesses.size());
    const int pages = pages_for(of.computed_ + count);
    while (std::ssize(of.pages_) < pages) of.pages_.push_back(pool_.take());
    of.guessed_.assign(1, part.ids.front());
    of.guessed_.insert(of.guessed_.end(), guesses.begin(), guesses.end());
    part = {&of, of.guessed_, part.start, of.pages_, 1 + count, count};
    left_.tokens -= count;
    left_.outputs -= count;
    entries_left_ -= pages - pages_for(of.computed_);
  }

  /// Counts a part's guess as computed if it is the token that the sequence has just drawn. Ask in order.
  static bool keep_guess(token_sequence& of, int guess) {
    if (of.tokens.back() != of.guessed_[1 + guess]) return false;
    ++of.computed_;
    ++of.next_output;
    return true;
  }

 private:
  [[nodiscard]] int scored_left() const {
    return std::max(limits_.scored - (limits_.outputs - left_.outputs), 0);
  }

  [[nodiscard]] int pages_for(int tokens) const { return ceil_div(tokens, limits_.page_tokens); }
  [[nodiscard]] bool has_room() const { return left_.sequences > 0 && left_.tokens > 0 && left_.outputs > 0; }
  static int known_tokens(const token_sequence& of) {
    return std::min(static_cast<int>(of.tokens.size()), of.planned_length);
  }

  [[nodiscard]] int ready_tokens(const token_sequence& of) const {
    if (of.next_output < known_tokens(of)) return known_tokens(of) - of.computed_;
    const bool drawing =
        of.runs_ahead && !pipeline_ && of.step_ + 1 == step_ && of.computed_ == std::ssize(of.tokens);
    return drawing && of.computed_ < of.planned_length ? 1 : 0;
  }

  /// Gives the next token a page of the sequence's own. False if the sequence itself had to make way.
  bool reserve(token_sequence& next) {
    const std::size_t index = next.computed_ / limits_.page_tokens;
    const auto needs_page = [&] {
      return index == next.pages_.size() || pool_.is_shared(next.pages_[index]);
    };
    while (needs_page() && pool_.available() == 0) {
      preempt();
      if (next.place_ != token_sequence::place::running) return false;
    }
    if (index == next.pages_.size()) {
      next.pages_.push_back(pool_.take());
    } else if (needs_page()) {
      const int shared = std::exchange(next.pages_[index], pool_.take());
      plan_.copies.emplace_back(shared, next.pages_[index]);
      pool_.release(shared);
    }
    return true;
  }

  /// The newest loses its pages and keeps its tokens. It is in no part of this step, since only decoding
  /// sequences take pages, and they do so in order.
  void preempt() {
    token_sequence& newest = *running_.back();
    remove(newest);
    add(newest);
    ++preemptions_;
  }

  void schedule(token_sequence& next, int count) {
    count = std::min(count, left_.tokens);
    // A chunk has one output at its end, or nothing but outputs.
    const int plain = next.next_output - next.computed_;
    if (plain > 0 && (next.outputs_apart || next.next_output + 1 < known_tokens(next)))
      count = std::min(count, plain);
    count = std::min(count, plain + std::min(left_.outputs, std::max(scored_left(), 1)));
    const int end = next.computed_ + count;
    if (pages_for(end) > entries_left_) return;
    const int outputs = std::max(0, end - next.next_output);
    if (end > std::ssize(next.tokens)) fed_[left_.sequences - 1] = next.drawn_;
    const std::span<const token_id> ids = end > std::ssize(next.tokens)
                                              ? std::span(&fed_[left_.sequences - 1], 1)
                                              : std::span(next.tokens).subspan(next.computed_, count);
    plan_.parts.push_back({&next, ids, next.computed_, next.pages_, outputs});
    --left_.sequences;
    left_.tokens -= count;
    left_.outputs -= outputs;
    entries_left_ -= pages_for(end);
    next.last_start_ = std::exchange(next.computed_, end);
    next.next_output += outputs;
    next.step_ = step_;
    next.drawn_ = sampled_at(limits_.outputs - left_.outputs - 1);
    publish(next);
  }

  /// Takes waiting sequences in order, up to the first that does not fit. Unless `urgent`, it leaves the
  /// running ones room to grow.
  void admit(bool urgent) {
    int slots = urgent ? limits_.sequences : limits_.sequences - running();
    for (auto place = waiting_.begin(); place != waiting_.end() && slots > 0 && has_room();) {
      token_sequence& next = *(place++)->second;
      if (next.next_output >= known_tokens(next)) continue;  // Its next token is still being drawn.
      --slots;
      const bool is_next = find_prefix(next);
      const int pages = pages_for(known_tokens(next));
      const int spare = urgent ? 0 : running() / 2;
      const bool fits =
          pages - std::ssize(next.pages_) + spare <= pool_.available() && pages <= entries_left_;
      if (!fits || !is_next) {
        release(next);
        if (!fits) return;
        continue;
      }
      while (std::ssize(next.pages_) < pages) next.pages_.push_back(pool_.take());
      if (rewinds_ && next.shares) copy_rest_of_prefix(next);
      if (next.cached_tokens_ < 0) next.cached_tokens_ = next.computed_;
      waiting_.erase(next.in_queue_);
      start(next);
      schedule(next, ready_tokens(next));
    }
  }

  void start(token_sequence& next) {
    running_.insert(std::ranges::upper_bound(running_, next.rank, {}, &token_sequence::rank), &next);
    next.place_ = token_sequence::place::running;
  }

  /// The last page goes first, so that a prefix outlasts what follows it.
  void release(token_sequence& owner) {
    std::for_each(owner.pages_.rbegin(), owner.pages_.rend(), [&](int page) { pool_.release(page); });
    owner.pages_.clear();
    owner.computed_ = owner.published_ = 0;
    owner.chain_ = 0;
  }

  /// Names the first page that the sequence has not published: by the page before, and by its tokens.
  [[nodiscard]] std::string next_key(const token_sequence& of) const {
    std::string key(reinterpret_cast<const char*>(&of.chain_), sizeof(of.chain_));
    key.append(reinterpret_cast<const char*>(
                   &of.tokens[static_cast<std::size_t>(of.published_) * limits_.page_tokens]),
               sizeof(token_id) * limits_.page_tokens);
    return of.published_ == 0 ? key + of.cache_space : key;
  }

  /// Takes the cached pages before the first output. False if this step fills one more, which is worth
  /// waiting for.
  bool find_prefix(token_sequence& next) {
    while (next.shares && next.computed_ + limits_.page_tokens <= next.next_output) {
      const auto found = pool_.find(next_key(next));
      if (!found) break;
      if (found->step == step_) return false;
      pool_.share(found->page);
      next.pages_.push_back(found->page);
      next.chain_ = found->serial;
      next.computed_ = ++next.published_ * limits_.page_tokens;
    }
    return true;
  }

  /// Copies the unfilled page of the running sequence that goes on alike for longest, if that saves an eighth
  /// of a page or more.
  void copy_rest_of_prefix(token_sequence& next) {
    int best_end = next.computed_ + (limits_.page_tokens / 8) - 1;
    const token_sequence* best = nullptr;
    for (const token_sequence* other : running_) {
      if (!other->shares || other->chain_ != next.chain_ || other->cache_space != next.cache_space) continue;
      const int queued = other->step_ == step_ ? other->last_start_ : other->computed_;
      const int most =
          std::min({queued, known_tokens(*other), next.next_output, next.computed_ + limits_.page_tokens});
      int end = next.computed_;
      while (end < most && other->tokens[end] == next.tokens[end]) ++end;
      if (end <= std::max(best_end, next.computed_)) continue;
      best_end = end;
      best = other;
    }
    if (best == nullptr) return;
    plan_.copies.emplace_back(best->pages_[next.published_], next.pages_[next.published_]);
    next.computed_ = best_end;
  }

  void publish(token_sequence& owner) {
    const int full = std::min(owner.computed_, static_cast<int>(owner.tokens.size())) / limits_.page_tokens;
    // Only a page of the step being planned is not yet queued.
    const std::uint64_t step = owner.step_ == step_ ? step_ : 0;
    for (; owner.shares && owner.published_ < full; ++owner.published_)
      owner.chain_ = pool_.publish(owner.pages_[owner.published_], next_key(owner), step);
  }

  batch_limits limits_;
  bool prefix_caching_;
  bool rewinds_;
  bool pipeline_;
  page_pool pool_;
  std::vector<token_sequence*> running_;  ///< By rank.
  std::multimap<std::uint64_t, token_sequence*> waiting_;
  std::uint64_t step_ = 1;
  std::uint64_t preemptions_ = 0;
  step_plan plan_;
  batch_limits left_;
  int entries_left_ = 0;
  std::vector<token_id> fed_ = std::vector<token_id>(limits_.sequences);
};

}  // namespace stagecraft
