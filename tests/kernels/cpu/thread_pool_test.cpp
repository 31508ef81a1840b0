#include "stagecraft/kernels/cpu/thread_pool.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <ctime>
#include <latch>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

namespace thread_pool_test {

using stagecraft::cpu_kernels::thread_pool;
using namespace std::chrono_literals;

TEST(ThreadPool, DoesEachTaskOnceHoweverManyThreadsShareTheCores) {
  std::mt19937 random(1);
  for (const int threads : {1, 2, 3, 7, 16}) {
    thread_pool pool(threads);
    for (int job = 0; job < 2000; ++job) {
      std::vector<int> times(random() % 50);
      pool.run(static_cast<int>(times.size()), [&](thread_pool::tasks& mine) {
        while (const auto task = mine.next()) times[*task] += mine.thread() < threads ? 1 : 2;
      });
      ASSERT_THAT(times, testing::Each(1)) << threads << " threads";
    }
  }
}

TEST(ThreadPool, AnExceptionReachesTheCallerWhenNoThreadIsAtWork) {
  thread_pool pool(4);
  for (int job = 0; job < 500; ++job) {
    std::atomic<int> working = 0;
    const auto work = [&](thread_pool::tasks& mine) {
      while (const auto task = mine.next()) {
        if (*task == job % 20) throw std::domain_error("mine");
        ++working;
        std::this_thread::yield();
        --working;
      }
    };
    ASSERT_THROW(pool.run(20, work), std::domain_error);
    ASSERT_EQ(working, 0);
  }
  EXPECT_NO_THROW(pool.run(1, [](thread_pool::tasks& mine) { mine.next(); }));
}

TEST(ThreadPool, OthersTakeTheTasksOfAThreadThatIsHeldUp) {
  constexpr int count = 100;
  thread_pool pool(3);
  std::atomic<int> begun = 0;
  std::latch others(count - 1);
  pool.run(count, [&](thread_pool::tasks& mine) {
    while (mine.next()) {
      if (begun++ == 0) {
        others.wait();
      } else {
        others.count_down();
      }
    }
  });
  EXPECT_EQ(begun, count);
}

TEST(ThreadPool, SleepsWhenIdleAndWakesForWork) {
  thread_pool pool(4);
  for (int round = 0; round < 2; ++round) {
    std::latch together(pool.threads());
    pool.run(pool.threads(), [&](thread_pool::tasks& mine) {
      while (mine.next()) together.arrive_and_wait();
    });
    const auto is_idle = [] {
      const std::clock_t before = std::clock();
      std::this_thread::sleep_for(50ms);
      return std::clock() - before < CLOCKS_PER_SEC / 2000;  // What this thread's own sleep may cost.
    };
    int tries = 100;
    while (tries > 0 && !is_idle()) --tries;
    EXPECT_GT(tries, 0);
  }
}

}  // namespace thread_pool_test
