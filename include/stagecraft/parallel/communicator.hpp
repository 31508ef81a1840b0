#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "stagecraft/parallel/packet_fields.hpp"

namespace stagecraft {

/// Packets of one topic are received in order, whatever others lie between them.
enum class topic : std::uint8_t { control, tensors, results, logits, pulse, failure, farewell };

/// Messages between the ranks of one job, which fails as a whole: once a rank reports an error, falls silent
/// or stops making progress, every call on every rank throws. A thread of its own keeps messages moving while
/// the caller computes, and sends the pulses that show it is alive.
class communicator {
  using clock = std::chrono::steady_clock;

 public:
  /// While one exists, this rank must wait for a message or note progress at least once in `patience`.
  class working {
   public:
    explicit working(communicator& ranks) : ranks_(ranks) { ranks_.count_work(1); }
    working(const working&) = delete;
    working& operator=(const working&) = delete;
    ~working() { ranks_.count_work(-1); }

   private:
    communicator& ranks_;
  };

  communicator(std::shared_ptr<transport> link, std::chrono::milliseconds patience)
      : link_(std::move(link)), patience_(patience), rank_(link_->rank()), peers_(link_->size()) {
    require(!link_->is_abandoned(), "a job has failed on this transport, so it can serve no other");
    for (int other = 0; other < size(); ++other) {
      if (other != rank_) others_.push_back(other);
    }
    watcher_ = std::thread([this] { watch(); });
  }
  communicator(const communicator&) = delete;
  communicator& operator=(const communicator&) = delete;

  /// Waits for the other ranks to leave too, so that the transport can serve another job.
  ~communicator() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    wake_.notify_one();
    lock.unlock();
    watcher_.join();
    lock.lock();
    if (!failure_) guarded([&] { post(others_, topic::farewell, {}); });
    for (const auto start = clock::now();; pause(lock, clock::now() - start)) {
      const bool is_moving = pump();
      const bool all_left = std::ranges::all_of(others_, [&](int other) { return peers_[other].has_left; });
      if (!is_moving && (failure_ || all_left)) break;
      // After a failure, it stays only to let the news out.
      if (clock::now() - start < (failure_ ? patience_ / 20 : patience_)) continue;
      link_->abandon();
      break;
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(peers_.size()); }
  [[nodiscard]] const std::vector<int>& others() const { return others_; }

  /// Returns at once, with the bytes that it sends and one more.
  std::shared_ptr<const packet> send(std::span<const int> to, topic about, packet bytes) {
    const std::scoped_lock lock(mutex_);
    throw_if_failed();
    progressed_ = clock::now();
    return post(to, about, std::move(bytes));
  }
  void send(int to, topic about, packet bytes) { send({&to, 1}, about, std::move(bytes)); }

  packet receive(int from, topic about) {
    std::unique_lock lock(mutex_);
    std::deque<packet>& inbox = peers_[from].inboxes.at(static_cast<int>(about));
    for (auto start = clock::now();; pause(lock, progressed_ - start)) {
      const bool is_moving = inbox.empty() && pump();
      progressed_ = clock::now();
      if (is_moving) start = progressed_;  // A large packet may move only a fragment for each call.
      if (!inbox.empty()) break;
      if (peers_[from].has_left) declare(fmt::format("rank {} has left the job", from));
      throw_if_failed();
    }
    packet next = std::move(inbox.front());
    inbox.pop_front();
    return next;
  }

  /// Every rank's packet, in order.
  std::vector<packet> all_gather(const packet& own) {
    send(others_, topic::control, own);
    std::vector<packet> all(size(), own);
    for (const int other : others_) all[other] = receive(other, topic::control);
    return all;
  }

  /// Throws if the job has failed.
  void note_progress() {
    const std::scoped_lock lock(mutex_);
    throw_if_failed();
    progressed_ = clock::now();
  }

  /// Does `work`. If that throws, the job fails, and what is thrown is its first failure on any rank.
  template <class Work>
  auto or_fail(const Work& work) {
    try {
      return work();
    } catch (const std::exception& problem) {
      const std::scoped_lock lock(mutex_);
      declare(size() == 1 ? problem.what() : fmt::format("rank {}: {}", rank_, problem.what()));
      throw error(*failure_);
    }
  }

  /// `listener` is called once, on the communicator's thread, if the job fails.
  void on_failure(std::function<void(const std::string&)> listener) {
    const std::scoped_lock lock(mutex_);
    listener_ = std::move(listener);
  }

 private:
  struct peer {
    std::array<std::deque<packet>, static_cast<int>(topic::pulse)> inboxes;
    clock::time_point heard = clock::now();
    bool has_left = false;
  };

  /// A short wait keeps its core, and a long one sleeps for most of the time.
  static void pause(std::unique_lock<std::mutex>& lock, clock::duration waited) {
    using namespace std::chrono_literals;
    lock.unlock();
    waited < 1ms ? std::this_thread::yield()
                 : std::this_thread::sleep_for(std::min<clock::duration>(waited / 32, 2ms));
    lock.lock();
  }

  void count_work(int change) {
    const std::scoped_lock lock(mutex_);
    work_ += change;
    progressed_ = clock::now();
    if (dozing_) wake_.notify_one();
  }

  // The members below need the lock.

  void throw_if_failed() const {
    if (failure_) throw error(*failure_);
  }

  std::shared_ptr<const packet> post(std::span<const int> to, topic about, packet bytes) {
    bytes.push_back(static_cast<std::byte>(about));
    auto shared = std::make_shared<const packet>(std::move(bytes));
    for (const int other : to) link_->send(other, shared);
    return shared;
  }

  void declare(const std::string& cause, bool tells_others = true) {
    if (failure_) return;
    failure_ = cause;
    link_->abandon();
    wake_.notify_one();
    if (tells_others) guarded([&] { post(others_, topic::failure, packet_writer().put_list(cause).take()); });
  }

  void guarded(const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception& problem) {
      declare(fmt::format("rank {}: {}", rank_, problem.what()), false);
    }
  }

  /// Moves packets in and out. True while some are under way.
  bool pump() {
    bool is_moving = false;
    guarded([&] {
      is_moving = link_->keep_sending();
      for (const int other : others_) {
        while (!peers_[other].has_left) {
          std::optional<packet> next = link_->poll(other);
          if (!next) break;
          file(peers_[other], *std::move(next));
        }
      }
    });
    return is_moving;
  }

  void file(peer& from, packet bytes) {
    const auto about = static_cast<topic>(bytes.at(bytes.size() - 1));
    bytes.pop_back();
    from.heard = clock::now();
    from.has_left = about == topic::farewell;
    if (about < topic::pulse) return from.inboxes.at(static_cast<int>(about)).push_back(std::move(bytes));
    if (about == topic::failure) declare(packet_reader(std::move(bytes)).get_list<std::string>(), false);
  }

  void check_health() {
    const auto now = clock::now();
    // While this whole process was paused, as in a suspended machine, it could neither hear nor work.
    if (const auto paused = now - std::exchange(checked_, now); paused > patience_ / 2) {
      for (peer& other : peers_) other.heard = std::min(now, other.heard + paused);
      progressed_ = std::min(now, progressed_ + paused);
    }
    const double seconds = std::chrono::duration<double>(patience_).count();
    for (const int other : others_) {
      if (!peers_[other].has_left && now - peers_[other].heard > patience_)
        declare(fmt::format("rank {} has died or stopped: it has been silent for {} s", other, seconds));
    }
    if (work_ > 0 && now - progressed_ > patience_)
      declare(fmt::format("rank {} has stalled: it has made no progress for {} s", rank_, seconds));
    if (failure_ || now - pulsed_ < patience_ / 20) return;
    pulsed_ = now;
    guarded([&] { post(others_, topic::pulse, {}); });
  }

  void watch() {
    using namespace std::chrono_literals;
    std::unique_lock lock(mutex_);
    while (!closing_) {
      const bool is_moving = pump();
      check_health();
      if (failure_ && listener_) {
        const auto listener = std::exchange(listener_, {});
        lock.unlock();
        listener(*failure_);
        lock.lock();
        continue;
      }
      dozing_ = failure_ || (!is_moving && work_ == 0);
      const clock::duration awake = is_moving ? 100us : 1000us;
      wake_.wait_for(lock, dozing_ ? std::min<clock::duration>(50ms, patience_ / 20) : awake);
    }
  }

  const std::shared_ptr<transport> link_;
  const std::chrono::milliseconds patience_;
  const int rank_;
  std::vector<int> others_;

  std::mutex mutex_;  ///< Guards the transport, and the rest.
  std::condition_variable wake_;
  std::vector<peer> peers_;
  std::optional<std::string> failure_;
  std::function<void(const std::string&)> listener_;
  clock::time_point progressed_ = clock::now();
  clock::time_point pulsed_;
  clock::time_point checked_ = clock::now();
  int work_ = 0;
  bool dozing_ = false;
  bool closing_ = false;
  std::thread watcher_;
};

}  // namespace stagecraft
