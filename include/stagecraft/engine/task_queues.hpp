#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

/// Where callbacks run. A task must not throw.
namespace stagecraft {

/// Tasks that wait for a thread to ask for them.
class task_queue {
 public:
  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

  /// Runs tasks until none is left. False if there was none.
  bool run() {
    for (bool any = false;; any = true) {
      std::unique_lock lock(mutex_);
      if (tasks_.empty()) return any;
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  void wait() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return !tasks_.empty(); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
};

/// Runs tasks on one thread while that keeps up, and adds another whenever a task has waited too long. So a
/// slow task holds up the others only for a moment.
class callback_pool {
 public:
  static constexpr auto patience = std::chrono::milliseconds(2);
  static constexpr int most_threads = 1024;

  callback_pool() = default;
  callback_pool(const callback_pool&) = delete;
  callback_pool& operator=(const callback_pool&) = delete;
  ~callback_pool() { finish(); }

  /// Comes before `post`, where a failure to start a thread can still be reported.
  void start() {
    const std::scoped_lock lock(mutex_);
    if (workers_.empty()) workers_.emplace_back([this] { work(); });
    if (!watcher_.joinable()) watcher_ = std::thread([this] { watch(); });
  }

  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.emplace_back(clock::now(), std::move(task));
    if (tasks_.size() > 1) return;
    posted_.notify_one();
    if (watcher_sleeps_) watched_.notify_one();
  }

  /// Runs what is left, and what that posts, and joins the threads.
  void finish() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    watched_.notify_one();
    lock.unlock();
    if (watcher_.joinable()) watcher_.join();
    lock.lock();
    closed_ = true;
    posted_.notify_all();
    lock.unlock();
    for (std::thread& worker : std::exchange(workers_, {})) worker.join();
  }

 private:
  using clock = std::chrono::steady_clock;

  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      ++idle_;
      posted_.wait(lock, [&] { return !tasks_.empty() || closed_; });
      --idle_;
      if (tasks_.empty()) return;
      std::function<void()> task = std::move(tasks_.front().second);
      tasks_.pop_front();
      lock.unlock();
      std::exchange(task, {})();
      lock.lock();
    }
  }

  void watch() {
    std::unique_lock lock(mutex_);
    while (!closing_ || !tasks_.empty()) {
      if (tasks_.empty()) {
        watcher_sleeps_ = true;
        watched_.wait(lock);
        watcher_sleeps_ = false;
      } else if (const clock::time_point due = tasks_.front().first + patience; clock::now() < due) {
        watched_.wait_until(lock, due);
      } else {
        idle_ > 0 ? posted_.notify_one() : add_worker();
        watched_.wait_for(lock, std::chrono::microseconds(200));
      }
    }
  }

  void add_worker() {
    try {
      if (workers_.size() < most_threads) workers_.emplace_back([this] { work(); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the others will get to the task
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable watched_;
  std::deque<std::pair<clock::time_point, std::function<void()>>> tasks_;
  std::vector<std::thread> workers_;
  std::thread watcher_;
  int idle_ = 0;
  bool watcher_sleeps_ = false;
  bool closing_ = false;
  bool closed_ = false;
};

}  // namespace stagecraft
