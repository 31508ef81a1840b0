// The graph on its own, with no model: two batches take turns, so that one computes while the other's
// transfer is under way.
#include <exception>
#include <future>
#include <iostream>

#include "stagecraft/graph/stepping.hpp"

using namespace stagecraft;

struct ask : operation<"ask", reads<key<"x", int>>, writes<key<"reply", std::future<int>>>> {
  void operator()(auto& state) const {
    state.set("reply"_key, std::async([x = state["x"_key]] { return x * x; }));
  }
};

struct receive : operation<"receive", consumes<key<"reply", std::future<int>>>, writes<key<"y", int>>> {
  void operator()(auto& state) const { state.set("y"_key, state.pop("reply"_key).get()); }
};

int main() try {
  const auto list = block<in<"x">, out<"y">>(ask{}, yield, receive{});
  const auto [a, b] = run_overlapped(list, values{"x"_key = 3}, list, values{"x"_key = 4}, /*offset=*/0);
  std::cout << a["y"_key] << ' ' << b["y"_key] << '\n';
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
