#pragma once

#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"

namespace stagecraft::cpu_kernels {

/// Shares numbered tasks among the calling thread and its helpers. Each thread gets a run of neighbouring
/// tasks, and takes others' when its own are done. A job ends when its tasks do, not when every thread has
/// arrived, so a thread that has lost its core holds up only a task that it has begun.
class thread_pool {
 public:
  /// One thread's way to the tasks of a job.
  class tasks {
   public:
    std::optional<int> next() {
      const std::optional<int> task = first_ ? std::exchange(first_, std::nullopt) : claim();
      if (task) ++taken_;
      return task;
    }
    [[nodiscard]] int thread() const { return thread_; }

   private:
    friend thread_pool;

    tasks(thread_pool& pool, int thread) : pool_(pool), thread_(thread), first_(claim()) {}

    // Near threads come first: their tasks share the most data with this one's.
    std::optional<int> claim() {
      for (; distance_ < static_cast<int>(std::bit_ceil(pool_.lanes_.size())); ++distance_) {
        const int owner = thread_ ^ distance_;
        if (owner >= pool_.threads()) continue;
        if (const auto task = pool_.lanes_[owner].take(distance_ == 0)) return task;
      }
      return std::nullopt;
    }

    thread_pool& pool_;
    int thread_;
    int distance_ = 0;
    int taken_ = 0;
    std::optional<int> first_;
  };

  explicit thread_pool(int threads) : lanes_(threads) {
    helpers_.reserve(threads);
    try {
      for (int thread = 1; thread < threads; ++thread)
        helpers_.emplace_back([this, thread] { help(thread); });
    } catch (const std::system_error& problem) {
      stop();
      fail("cannot start {} threads: {}", threads, problem.what());
    }
  }
  thread_pool(const thread_pool&) = delete;
  thread_pool& operator=(const thread_pool&) = delete;
  ~thread_pool() { stop(); }

  [[nodiscard]] int threads() const { return static_cast<int>(lanes_.size()); }

  /// Calls `work(tasks&)` on each thread that gets any of the `count` tasks. It must do every task that it is
  /// given until there are none. If it throws, tasks may be left undone, and the first exception is passed on
  /// once no thread is at work. One thread at a time may call this.
  template <class Work>
  void run(int count, const Work& work) {
    run(count, &work, [](const void* erased, tasks& mine) { (*static_cast<const Work*>(erased))(mine); });
  }

 private:
  /// Two cache lines, which processors fetch together.
  static constexpr int apart = 128;

  struct lane {
    /// The next task in the low half, and the end in the high half.
    alignas(apart) std::atomic<std::uint64_t> range = 0;
    alignas(apart) std::atomic<bool> asleep = false;
    std::mutex mutex;
    std::condition_variable alarm;

    static bool is_empty(std::uint64_t tasks) { return static_cast<std::uint32_t>(tasks) == tasks >> 32U; }

    std::optional<int> take(bool from_front) {
      for (std::uint64_t left = range.load(std::memory_order_relaxed); !is_empty(left);) {
        const std::uint64_t rest = from_front ? left + 1 : left - (std::uint64_t{1} << 32U);
        if (range.compare_exchange_weak(left, rest)) return static_cast<int>(from_front ? left : rest >> 32U);
      }
      return std::nullopt;
    }

    /// Spins, then offers its core to others, then sleeps. It may return early once it has slept.
    void wait(const auto& ready) {
      using namespace std::chrono_literals;
      const auto start = std::chrono::steady_clock::now();
      for (auto waited = 0ns; waited < 2ms; waited = std::chrono::steady_clock::now() - start) {
        for (int i = 0; i < 16; ++i) {
          if (ready()) return;
          relax();
        }
        if (waited > 50us) std::this_thread::yield();
      }
      std::unique_lock lock(mutex);
      asleep = true;
      if (!ready()) alarm.wait(lock);
      asleep = false;
    }

    void wake() {
      if (!asleep) return;
      const std::lock_guard lock(mutex);
      asleep = false;
      alarm.notify_one();
    }
  };

  static void relax() {
#ifdef __x86_64__
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  void run(int count, const void* work, void (*call)(const void*, tasks&)) {
    work_ = work;
    call_ = call;
    unfinished_.store(count, std::memory_order_relaxed);
    const auto start_of = [&](std::uint64_t thread) {
      return ((thread * count) + threads() - 1) / threads();
    };
    for (int thread = threads() - 1; thread >= 0; --thread) {
      if (start_of(thread) == start_of(thread + 1)) continue;
      // The last store is also the fence that wakers need; ordering each would cost a cache miss apiece.
      lanes_[thread].range.store(start_of(thread) | (start_of(thread + 1) << 32U),
                                 thread == 0 ? std::memory_order_seq_cst : std::memory_order_release);
    }
    for (int thread = 1; thread < threads(); ++thread) {
      if (start_of(thread) < start_of(thread + 1)) lanes_[thread].wake();
    }
    serve(0);
    while (unfinished_ != 0) lanes_[0].wait([this] { return unfinished_ == 0; });
    if (failure_) {
      failed_ = false;
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

  // The job cannot end, or change, between a claim and the subtraction.
  void serve(int thread) {
    tasks mine(*this, thread);
    if (!mine.first_) return;
    try {
      call_(work_, mine);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
      while (mine.next()) {
      }
    }
    if (unfinished_.fetch_sub(mine.taken_) == mine.taken_) lanes_[0].wake();
  }

  void help(int thread) {
    lane& own = lanes_[thread];
    while (!stopping_) {
      own.wait([&] { return !lane::is_empty(own.range) || stopping_; });
      serve(thread);
    }
  }

  void stop() {
    stopping_ = true;
    for (lane& each : lanes_) each.wake();
    for (std::thread& helper : helpers_) helper.join();
  }

  std::vector<lane> lanes_;
  std::vector<std::thread> helpers_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  alignas(apart) const void* work_ = nullptr;
  void (*call_)(const void*, tasks&) = nullptr;
  alignas(apart) std::atomic<int> unfinished_ = 0;
};

}  // namespace stagecraft::cpu_kernels
