#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "stagecraft/engine/load_options.hpp"
#include "stagecraft/engine/runner.hpp"
#include "stagecraft/engine/task_queues.hpp"

namespace stagecraft {

/// The engine has as many requests as `max_requests` allows. A later try may succeed.
class queue_full : public error {
 public:
  using error::error;
};

/// The engine takes no more requests: its model failed, or it is being destroyed.
class engine_stopped : public error {
 public:
  using error::error;
};

/// Hands requests and aborts from any thread to the one that runs the steps. Channels keep it alive, so it is
/// closed rather than destroyed.
class engine_loop {
 public:
  engine_loop(std::unique_ptr<model> source, job_context jobs, const engine_options& options,
              std::unique_ptr<speculator> guesser)
      : context(std::move(jobs)),
        options_(options),
        runner_(std::in_place, std::move(source), options.prefix_caching, std::move(guesser)) {}

  const job_context context;

  std::uint64_t next_serial() { return ++serials_; }

  /// A caller that holds back its own requests need not be `limited`.
  void add(std::unique_ptr<job> added, bool limited) {
    const std::scoped_lock lock(mutex_);
    if (stopped_) throw engine_stopped(*stopped_);
    const generate_options& options = added->options();
    require(options.n <= options_.max_requests, "n is {}; max_requests is {}", options.n,
            options_.max_requests);
    if (limited && samples_ + options.n > options_.max_requests) {
      throw queue_full(fmt::format("the queue is full: it has {} requests, and max_requests is {}", samples_,
                                   options_.max_requests));
    }
    require(options.id.empty() || !ids_.contains(options.id), "a live request already has the id \"{}\"",
            options.id);
    if (options_.background && !thread_.joinable()) start_thread();
    if (!options.id.empty()) ids_.emplace(options.id, added->serial);
    samples_ += options.n;
    ++requests_;
    arrivals_.push_back(std::move(added));
    changed_.notify_one();
  }

  void abort(std::uint64_t serial) {
    const std::scoped_lock lock(mutex_);
    if (requests_ > 0) aborts_.push_back(serial);
  }

  void abort(const std::string& id) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = ids_.find(id); found != ids_.end()) aborts_.push_back(found->second);
  }

  void start() {
    const std::scoped_lock lock(mutex_);
    if (stopped_) throw engine_stopped(*stopped_);
    require(!thread_.joinable(), "the background loop is already running");
    pool_.start();
    start_thread();
  }

  [[nodiscard]] bool runs_by_itself() const { return options_.background || started_; }

  [[nodiscard]] engine_stats stats() const {
    const std::scoped_lock lock(mutex_);
    engine_stats now = stats_;
    now.requests = requests_;
    return now;
  }

  /// Why it takes no more requests.
  [[nodiscard]] std::optional<std::string> problem() const {
    const std::scoped_lock lock(mutex_);
    return stopped_;
  }

  /// Where the callbacks of a request that nobody blocks on are to run.
  std::function<void(std::function<void()>)> callback_thread() {
    const std::scoped_lock lock(mutex_);
    if (options_.background && !stopped_) pool_.start();
    return [this](std::function<void()> task) {
      runs_by_itself() ? pool_.post(std::move(task)) : stepped_callbacks_.post(std::move(task));
    };
  }

  /// Throws if the caller would wait for the step that it is part of.
  void require_outside_step() const {
    require(driver_ != std::this_thread::get_id(),
            "a logit processor cannot wait for the engine that is running it");
  }

  /// One step on the caller's thread, and then its callbacks. False if nothing is left to do.
  bool step() {
    const bool busy = advance();
    return stepped_callbacks_.run() || busy;
  }

  /// Aborts every request, joins the threads and runs the last callbacks. Gives the model unless it failed.
  std::unique_ptr<model> close() {
    {
      const std::scoped_lock lock(mutex_);
      if (!stopped_) stopped_ = "the engine has been destroyed";
      changed_.notify_one();
    }
    if (thread_.joinable()) thread_.join();
    advance();
    stepped_callbacks_.run();
    pool_.finish();
    const std::scoped_lock driving(driving_);
    std::unique_ptr<model> source;
    try {
      if (runner_ && !failure_) source = runner_->release();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no request is left to tell
    }
    runner_.reset();
    return source;
  }

 private:
  void start_thread() {
    thread_ = std::thread([this] {
      for (bool busy = true;; busy = step()) {
        std::unique_lock lock(mutex_);
        if (!busy) changed_.wait(lock, [&] { return !arrivals_.empty() || stopped_; });
        if (stopped_) return;
      }
    });
    started_ = true;
  }

  bool advance() {
    require_outside_step();
    const std::scoped_lock driving(driving_);
    if (!runner_) return false;
    driver_ = std::this_thread::get_id();
    try {
      if (hand_over()) {
        report();
        runner_->step();
      }
    } catch (...) {
      stop_for(std::current_exception());
    }
    report();
    driver_ = std::thread::id();
    const std::scoped_lock lock(mutex_);
    return !stopped_ && (!runner_->is_idle() || !arrivals_.empty());
  }

  /// False, with every request ended, if the engine has stopped.
  bool hand_over() {
    std::unique_lock lock(mutex_);
    std::vector<std::unique_ptr<job>> arrivals = std::exchange(arrivals_, {});
    const std::vector<std::uint64_t> aborts = std::exchange(aborts_, {});
    const bool stopped = stopped_.has_value();
    lock.unlock();
    for (std::unique_ptr<job>& added : arrivals) runner_->add(std::move(added));
    for (const std::uint64_t serial : aborts) runner_->abort(serial);
    if (stopped) runner_->abort_all(failure_);
    return !stopped;
  }

  void stop_for(const std::exception_ptr& cause) {
    std::string message = "the engine has failed";
    try {
      std::rethrow_exception(cause);
    } catch (const std::exception& problem) {
      message += fmt::format(": {}", problem.what());
    } catch (...) {  // NOLINT(bugprone-empty-catch): it has no message
    }
    failure_ = std::make_exception_ptr(engine_stopped(message));
    {
      const std::scoped_lock lock(mutex_);
      stopped_ = message;
    }
    hand_over();
  }

  /// By the time that a reader learns of its request's end, its id and its pages are free.
  void report() {
    const std::vector<std::unique_ptr<job>> ended = runner_->take_ended();
    {
      const std::scoped_lock lock(mutex_);
      stats_ = runner_->stats();
      for (const std::unique_ptr<job>& one : ended) {
        ids_.erase(one->options().id);
        samples_ -= one->options().n;
        --requests_;
      }
    }
    for (const std::unique_ptr<job>& one : ended) one->close();
  }

  const engine_options options_;
  std::atomic<std::uint64_t> serials_ = 0;
  std::atomic<bool> started_ = false;
  task_queue stepped_callbacks_;
  callback_pool pool_;

  mutable std::mutex mutex_;  ///< Guards the members down to `thread_`.
  std::condition_variable changed_;
  std::vector<std::unique_ptr<job>> arrivals_;
  std::vector<std::uint64_t> aborts_;
  std::unordered_map<std::string, std::uint64_t> ids_;
  int requests_ = 0;
  int samples_ = 0;
  engine_stats stats_;
  std::optional<std::string> stopped_;
  std::thread thread_;

  std::mutex driving_;  ///< Guards the rest.
  std::atomic<std::thread::id> driver_;
  std::optional<runner> runner_;
  std::exception_ptr failure_;
};

}  // namespace stagecraft
