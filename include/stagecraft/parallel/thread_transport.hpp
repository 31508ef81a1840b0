#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/parallel/transport.hpp"

namespace stagecraft {

/// A rank that is a thread of this process.
class thread_transport final : public transport {
 public:
  /// One for each thread.
  static std::vector<std::shared_ptr<transport>> make(int ranks) {
    require_between("the number of ranks", ranks, 1, 1024);
    const auto shared = std::make_shared<queues>(ranks);
    std::vector<std::shared_ptr<transport>> all(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      all[rank] = std::shared_ptr<transport>(new thread_transport(shared, rank));
    return all;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return shared_->ranks; }

  void send(int to, std::shared_ptr<const packet> bytes) override {
    const std::scoped_lock lock(shared_->mutex);
    shared_->between[(rank_ * size()) + to].push_back(*bytes);
  }

  std::optional<packet> poll(int from) override {
    const std::scoped_lock lock(shared_->mutex);
    std::deque<packet>& waiting = shared_->between[(from * size()) + rank_];
    if (waiting.empty()) return std::nullopt;
    packet next = std::move(waiting.front());
    waiting.pop_front();
    return next;
  }

 private:
  struct queues {
    explicit queues(int count) : ranks(count), between(count * count) {}

    int ranks;
    std::mutex mutex;
    std::vector<std::deque<packet>> between;  ///< [from][to]
  };

  thread_transport(std::shared_ptr<queues> shared, int rank) : shared_(std::move(shared)), rank_(rank) {}

  std::shared_ptr<queues> shared_;
  int rank_;
};

}  // namespace stagecraft
