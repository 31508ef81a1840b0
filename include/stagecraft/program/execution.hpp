#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/program/backend.hpp"
#include "stagecraft/program/graph.hpp"

namespace stagecraft {

using program_arguments = std::map<std::string, std::string>;

namespace detail {

/// One run of a program. A node starts when its inputs have ended, on whichever thread ended the last of
/// them, so streams need no threads. A node whose input failed fails in the same way.
class execution : public std::enable_shared_from_this<execution> {
 public:
  execution(program_backend& backend, program_arguments given, const reply_settings& defaults)
      : arguments(std::move(given)),
        backend_(backend),
        defaults_(defaults.over({.max_tokens = 128, .temperature = 1})) {}

  const program_arguments arguments;

  /// Its inputs must have been added.
  void add(const program_node& node) {
    std::unique_lock lock(mutex_);
    if (node.id >= std::ssize(slots_)) slots_.resize(node.id + 1);
    slot& added = slots_[node.id];
    added.node = node;
    ++unfinished_;
    for (const int input : node.inputs()) {
      if (slots_[input].has_ended) continue;
      slots_[input].users.push_back(node.id);
      ++added.missing;
    }
    if (added.missing == 0) run({node.id}, lock);
  }

  /// Waits for a node. Throws if it failed.
  std::string piece(int id) {
    const std::unique_lock lock = wait_until([&] { return slots_[id].has_ended; });
    if (slots_[id].failure) std::rethrow_exception(slots_[id].failure);
    return slots_[id].piece;
  }

  /// The same for the text that follows `after` and ends with `last`.
  std::string text(int last, int after = no_node) {
    if (last != no_node) piece(last);
    const std::scoped_lock lock(mutex_);
    return prompt_of(last, after).text;
  }

  void wait() {
    wait_until([&] { return unfinished_ == 0; });
  }

 private:
  struct slot {
    program_node node;
    int missing = 0;
    std::vector<int> users;
    bool has_ended = false;
    std::string piece;
    std::exception_ptr failure;
  };

  std::unique_lock<std::mutex> wait_until(const std::function<bool()>& ready) {
    std::unique_lock lock(mutex_);
    while (!ready()) {
      // Any change may have given the back end work that nobody else will help with.
      const std::uint64_t seen = changes_;
      lock.unlock();
      const bool helped = backend_.help();
      lock.lock();
      if (!helped) changed_.wait(lock, [&] { return changes_ != seen; });
    }
    return lock;
  }

  [[nodiscard]] program_prompt prompt_of(int last, int after = no_node) const {
    std::vector<const slot*> chain;
    for (int id = last; id != after; id = slots_[id].node.previous) chain.push_back(&slots_[id]);
    program_prompt prompt;
    std::for_each(chain.rbegin(), chain.rend(),
                  [&](const slot* one) { prompt.append(one->piece, one->node.is_mark); });
    return prompt;
  }

  void run(std::deque<int> ready, std::unique_lock<std::mutex>& lock) {
    using form = program_node::form;
    ++unfinished_;  // Nobody may leave while this thread is in the back end.
    for (; !ready.empty(); ready.pop_front()) {
      slot& next = slots_[ready.front()];
      const program_node& node = next.node;
      for (const int input : node.inputs()) {
        if (!next.failure) next.failure = slots_[input].failure;
      }
      if (!next.failure && (node.kind == form::gen || node.kind == form::select) && launch(next, lock))
        continue;
      next.piece = node.kind == form::variable ? slots_[node.source].piece : node.text;
      if (node.kind == form::argument && !node.is_bound) next.piece = arguments.at(node.name);
      end(next, ready);
    }
    --unfinished_;
    ++changes_;
    changed_.notify_all();
  }

  void end(slot& ended, std::deque<int>& ready) {
    ended.has_ended = true;
    --unfinished_;
    for (const int user : ended.users) {
      if (--slots_[user].missing == 0) ready.push_back(user);
    }
  }

  /// False if the back end refuses it.
  bool launch(slot& next, std::unique_lock<std::mutex>& lock) {
    const program_node& node = next.node;
    const program_prompt prompt = prompt_of(node.previous);
    lock.unlock();
    const auto give = [self = shared_from_this(), &next](std::string piece, std::exception_ptr failure) {
      std::unique_lock answering(self->mutex_);
      next.piece = std::move(piece);
      next.failure = std::move(failure);
      std::deque<int> ready;
      self->end(next, ready);
      self->run(std::move(ready), answering);
    };
    try {
      node.kind == program_node::form::gen ? backend_.generate(prompt, options_of(node), give)
                                           : backend_.select(prompt, node.choices, give);
      lock.lock();
      return true;
    } catch (...) {
      lock.lock();
      next.failure = std::current_exception();
      return false;
    }
  }

  [[nodiscard]] generate_options options_of(const program_node& node) const {
    generate_options options = defaults_;
    if (node.settings.format) options.stop.clear();
    if (options.seed) *options.seed += node.stream;  // Or forks of one text would all say the same.
    return node.settings.over(std::move(options));
  }

  program_backend& backend_;
  const generate_options defaults_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<slot> slots_;  ///< By id. Growing moves none.
  int unfinished_ = 0;
  std::uint64_t changes_ = 0;
};

}  // namespace detail
}  // namespace stagecraft
