#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "stagecraft/engine/request.hpp"
#include "stagecraft/text/grammar/grammar.hpp"

namespace stagecraft::detail::grammars {

using state_id = int;

/// A deterministic automaton for a grammar, built as far as texts explore it. A state is the set of ways in
/// which a text may go on, and each way is a stack of rules still to match. Equal stacks and equal sets get
/// one number, so a step that has been taken before is one look-up.
class automaton {
 public:
  static constexpr state_id dead = 0;
  static constexpr int max_effort = 1 << 18;
  static constexpr std::size_t max_bytes = std::size_t{64} << 20U;

  automaton(std::shared_ptr<const grammar> source, rule_id root) : source_(std::move(source)) {
    std::array<bool, 257> starts_class{};
    for (const rule& one : source_->rules()) {
      if (one.kind == rule::form::bytes) starts_class[one.least] = starts_class[one.most + 1] = true;
    }
    for (int byte = 1; byte < 256; ++byte)
      class_of_[byte] = class_of_[byte - 1] + (starts_class[byte] ? 1 : 0);
    classes_ = class_of_.back() + 1;
    close({});
    start_ = close({push(root, 0, done)});
  }

  [[nodiscard]] state_id start() const { return start_; }
  [[nodiscard]] bool accepts(state_id state) const { return state != dead && sets_[state]->front() == done; }
  /// Whether the text is complete, and nothing can follow.
  [[nodiscard]] bool is_final(state_id state) const { return sets_[state]->size() == 1 && accepts(state); }
  [[nodiscard]] std::size_t size_bytes() const { return set_bytes_ + (76 * frames_.size()); }

  /// Building throws once it has taken `max_effort` since this call.
  void renew_effort() { effort_limit_ = effort_ + max_effort; }
  [[nodiscard]] std::int64_t effort() const { return effort_; }

  state_id step(state_id from, unsigned char byte) {
    const state_id known = steps_[(static_cast<std::size_t>(from) * classes_) + class_of_[byte]];
    return known != unknown ? known : build_step(from, byte);
  }

  state_id step(state_id from, std::string_view bytes) {
    for (const char byte : bytes) from = step(from, static_cast<unsigned char>(byte));
    return from;
  }

  /// The state that `other`, of the same grammar, calls `state`. With a `horizon`, it is instead one that no
  /// text of so many bytes tells from it: a count that is far from its limits is set back.
  state_id copy(const automaton& other, state_id state, int horizon = unbounded) {
    std::vector<stack_id> copies;
    std::vector<frame> frames;
    for (const stack_id stack : *other.sets_[state]) {
      for (stack_id at = stack; at != done; at = frames.back().below) frames.push_back(other.frames_[at]);
      spend(static_cast<int>(frames.size()));
      stack_id made = done;
      for (; !frames.empty(); frames.pop_back())
        made = push(frames.back().top, blurred(frames.back(), horizon), made);
      copies.push_back(made);
    }
    return close(std::move(copies));
  }

 private:
  using stack_id = int;
  static constexpr stack_id done = 0;
  static constexpr state_id unknown = -1;

  struct frame {
    rule_id top;
    int progress;  ///< How many parts or repeats are behind it.
    stack_id below;

    friend bool operator==(const frame&, const frame&) = default;
  };

  struct frame_hash {
    std::size_t operator()(const frame& key) const {
      constexpr std::size_t odd = 0x9E3779B97F4A7C15;
      return (((key.top * odd) + key.progress) * odd) + key.below;
    }
  };

  [[nodiscard]] int blurred(const frame& at, int horizon) const {
    const rule& top = source_->rules()[at.top];
    if (top.kind != rule::form::repeat || horizon == unbounded) return at.progress;
    const int shortest = source_->rules()[top.parts[0]].shortest;
    if (shortest <= 0) return at.progress;
    const int reach = at.progress + (horizon / shortest) + 2;
    if (reach < top.least) return 0;
    return at.progress > top.least && reach < top.most ? top.least : at.progress;
  }

  stack_id push(rule_id top, int progress, stack_id below) {
    const auto [known, is_new] =
        stack_ids_.try_emplace({top, progress, below}, static_cast<int>(frames_.size()));
    const stack_id stack = known->second;
    if (!is_new) return stack;
    frames_.push_back(known->first);
    visited_.push_back(0);
    closures_.push_back(unknown);
    kinds_.push_back(stack);
    const rule& matched = source_->rules()[top];
    const int needed = matched.kind == rule::form::repeat ? std::min(progress, matched.least) : progress;
    if (needed != progress || kinds_[below] != below) {
      const stack_id kind = push(top, needed, kinds_[below]);
      kinds_[stack] = kind;
    }
    return stack;
  }

  /// Of two stacks of one kind, whether `a` has used no more of any repeat, and so matches all that `b` does.
  bool covers(stack_id a, stack_id b) {
    for (; a != b; a = frames_[a].below, b = frames_[b].below) {
      spend(1);
      if (frames_[a].progress > frames_[b].progress) return false;
    }
    return true;
  }

  /// Without this, "(\S+\s?){1,50}" would keep a stack for every number of words that a text might be.
  void drop_covered(std::vector<stack_id>& set) {
    std::ranges::sort(set, {}, [&](stack_id stack) { return kinds_[stack]; });
    std::vector<stack_id> kept;
    std::ptrdiff_t first = 0;  // Of the current kind.
    for (const stack_id stack : set) {
      if (!kept.empty() && kinds_[kept.back()] != kinds_[stack]) first = std::ssize(kept);
      if (std::any_of(kept.begin() + first, kept.end(), [&](stack_id other) { return covers(other, stack); }))
        continue;
      kept.erase(std::remove_if(kept.begin() + first, kept.end(),
                                [&](stack_id other) { return covers(stack, other); }),
                 kept.end());
      kept.push_back(stack);
    }
    set = std::move(kept);
  }

  [[gnu::noinline]] state_id build_step(state_id from, unsigned char byte) {
    std::vector<stack_id> moved;
    for (const stack_id stack : *sets_[from]) {
      const rule& top = source_->rules()[frames_[stack].top];
      if (stack != done && top.least <= byte && byte <= top.most) moved.push_back(frames_[stack].below);
    }
    spend(1 + static_cast<int>(sets_[from]->size() / 16));
    state_id to = moved.size() == 1 ? closures_[moved[0]] : unknown;
    if (to == unknown) to = moved.empty() ? dead : close(moved);
    if (moved.size() == 1) closures_[moved[0]] = to;
    return steps_[(static_cast<std::size_t>(from) * classes_) + class_of_[byte]] = to;
  }

  void spend(int effort) {
    effort_ += effort;
    if (effort_ > effort_limit_)
      throw format_too_costly(
          fmt::format("the format is too ambiguous: one token takes more than {} steps", max_effort));
    if (size_bytes() > max_bytes)
      throw format_too_costly(
          fmt::format("the format is too complex: its states take more than {} bytes", max_bytes));
  }

  /// Unfolds stacks until each is done or has a range of bytes on top.
  state_id close(std::vector<stack_id> open) {
    std::vector<stack_id> set;
    ++visit_;
    while (!open.empty()) {
      spend(1);
      const stack_id stack = open.back();
      open.pop_back();
      if (std::exchange(visited_[stack], visit_) == visit_) continue;
      if (stack == done || source_->rules()[frames_[stack].top].kind == rule::form::bytes) {
        set.push_back(stack);
      } else {
        unfold(frames_[stack], open);
      }
    }
    drop_covered(set);
    std::ranges::sort(set);
    const auto [known, is_new] = state_ids_.try_emplace(std::move(set), static_cast<int>(sets_.size()));
    if (is_new) {
      sets_.push_back(&known->first);
      steps_.resize(steps_.size() + classes_, unknown);
      set_bytes_ += 128 + (sizeof(int) * (classes_ + known->first.size()));
    }
    return known->second;
  }

  void unfold(frame at, std::vector<stack_id>& open) {
    const rule& top = source_->rules()[at.top];
    if (!top.can_match()) return;
    if (top.kind == rule::form::choice) {
      for (const rule_id part : top.parts) open.push_back(push(part, 0, at.below));
    } else if (top.kind == rule::form::repeat) {
      if (at.progress >= top.least) open.push_back(at.below);
      // Where the count no longer matters it stands still, so that states recur.
      const int next = top.most == unbounded && at.progress == top.least ? at.progress : at.progress + 1;
      if (at.progress < top.most) open.push_back(push(top.parts[0], 0, push(at.top, next, at.below)));
    } else if (top.parts.empty()) {
      open.push_back(at.below);
    } else {
      const bool is_last = at.progress + 1 == std::ssize(top.parts);
      open.push_back(
          push(top.parts[at.progress], 0, is_last ? at.below : push(at.top, at.progress + 1, at.below)));
    }
  }

  std::shared_ptr<const grammar> source_;
  std::array<std::uint8_t, 256> class_of_{};  ///< No rule tells the bytes of one class apart.
  int classes_ = 0;
  std::vector<frame> frames_{{grammar::empty, 0, done}};
  std::vector<std::uint64_t> visited_{0};
  std::vector<state_id> closures_{unknown};  ///< Of each stack alone.
  std::vector<stack_id> kinds_{done};  ///< Each stack without its repeats beyond those that are required.
  std::uint64_t visit_ = 0;
  std::unordered_map<frame, stack_id, frame_hash> stack_ids_;
  std::map<std::vector<stack_id>, state_id> state_ids_;
  std::vector<const std::vector<stack_id>*> sets_;
  std::vector<state_id> steps_;  ///< [states][classes]
  std::size_t set_bytes_ = 0;
  std::int64_t effort_ = 0;
  std::int64_t effort_limit_ = max_effort;
  state_id start_ = dead;
};

}  // namespace stagecraft::detail::grammars
