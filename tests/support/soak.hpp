#pragma once

#include <gtest/gtest.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <future>

#include <optional>
#include <utility>
#include <vector>

#include "stagecraft/engine/engine.hpp"
#include "support/plain_loop.hpp"
#include "support/random_requests.hpp"

namespace stagecraft::test {

/// Four threads send seeded requests of every kind to an engine, and misbehave with some of them.
class soak {
 public:
  /// `alone(prompt, options)` gives what a request must get.
  using reference =
      std::function<std::vector<completion>(const std::vector<token_id>&, const generate_options&)>;

  soak(engine& llm, reference alone, int longest) : llm_(llm), alone_(std::move(alone)), longest_(longest) {}

  /// Runs ten rounds, after each of which every page must have returned.
  void run(int requests) {
    std::vector<std::size_t> heap;
    for (int round = 0; round < 10; ++round) {
      std::vector<std::future<void>> clients;
      clients.reserve(4);
      for (int i = 0; i < 4; ++i)
        clients.push_back(
            std::async(std::launch::async, [=, this] { client((round * 4) + i, requests / 40); }));
      for (std::future<void>& one : clients) one.get();
      EXPECT_EQ(llm_.stats().requests, 0);
      EXPECT_EQ(llm_.stats().used_pages, 0);
      heap.push_back(mallinfo2().uordblks);
    }
    EXPECT_GT(survivors_, requests / 2);
    EXPECT_GT(llm_.stats().preemptions, requests / 100);
    // Less than 256 bytes for each later request, which is far less than any one holds. A short run shows
    // only what the allocator keeps for its threads.
    if (requests >= 10000) {
      EXPECT_LT(heap.back(), heap[4] + (std::size_t{128} * requests));
    }
  }

 private:
  struct thrown : std::exception {};

  struct sent {
    generate_options options;
    bool may_abort = false;
    bool throws = false;
    std::atomic<int> ends = 0;
    std::size_t tokens = 0;
    std::optional<request_handle> handle;
  };

  void client(int seed, int count) {
    random_requests random(seed, llm_.info().vocab_size);
    std::deque<sent> window;
    for (int i = 0; i < count; ++i) {
      if (random.one_in(20)) {
        EXPECT_THROW(llm_.submit(std::vector<token_id>{1, llm_.info().vocab_size}), error);
        continue;
      }
      send(window.emplace_back(), random);
      sent& any = window[random.between(0, static_cast<int>(window.size()) - 1)];
      if (random.one_in(10)) {
        any.may_abort = true;
        any.handle->abort();
      }
      for (; window.size() > (i + 1 < count ? 12 : 0); window.pop_front()) check(window.front());
    }
    for (sent& one : window) check(one);
  }

  void send(sent& next, random_requests& random) {
    generate_options options = next.options = random.options(longest_);
    next.throws = random.one_in(15);
    if (random.one_in(30)) {
      next.may_abort = true;
      options.deadline =
          std::chrono::steady_clock::now() + std::chrono::microseconds(random.between(0, 3000));
    }
    options.on_token = [&next](std::size_t, token_id) {
      if (next.throws) throw thrown();
      ++next.tokens;
    };
    options.on_finish = [&next](auto, const auto&, const auto&) { ++next.ends; };
    next.handle = llm_.submit(random.prompt(longest_), options);
  }

  void check(sent& one) {
    try {
      const generation result = one.handle->get();
      EXPECT_EQ(one.tokens, result.usage.completion_tokens);
      if (std::ranges::count(result.samples, finish_reason::abort, &completion::finish) > 0) {
        EXPECT_TRUE(one.may_abort);
      } else if (one.options.beam_width == 0 ||
                 !one.may_abort) {  // An aborted search may have enough finished beams.
        EXPECT_FALSE(one.throws);
        EXPECT_TRUE(same_tokens(result.samples, alone_(result.prompt_token_ids, one.options)));
        ++survivors_;
      }
    } catch (const thrown&) {
      EXPECT_TRUE(one.throws);
    }
    EXPECT_EQ(one.ends, 1);
  }

  engine& llm_;
  reference alone_;
  int longest_;
  std::atomic<int> survivors_ = 0;
};

}  // namespace stagecraft::test
