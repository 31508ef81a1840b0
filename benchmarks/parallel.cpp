// Usage: mpirun -n 2 benchmark_parallel overlap [TRACE.json]
//        mpirun -n N benchmark_parallel memory [STAGES]
// The figures of docs/parallel.md that need several processes, at the Llama 3.2 1B shape on the CPU.
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <exception>
#include <iostream>
#include <limits>
#include <memory>
#include <mutex>
#include <numeric>
#include <string>
#include <vector>

#include "../examples/cli/shapes.hpp"
#include "../examples/cli/terminal.hpp"
#include "stagecraft/api/parallel.hpp"
#include "stagecraft/parallel/mpi_transport.hpp"

namespace {

using namespace stagecraft;
using moment = std::chrono::steady_clock::time_point;
using seconds = std::chrono::duration<double>;

moment now() { return std::chrono::steady_clock::now(); }

/// Ranges with their real times, in the Trace Event format that Perfetto opens.
class timeline final : public profiler {
 public:
  void push(const std::string& name) override { open_.emplace_back(name, now()); }
  void pop() noexcept override {
    const auto& [name, start] = open_.back();
    add(name, 0, start, now());
    open_.pop_back();
  }

  void add(const std::string& name, int row, moment start, moment end) {
    const std::scoped_lock lock(mutex_);
    events_.push_back({{"name", name},
                       {"ph", "X"},
                       {"pid", 0},
                       {"tid", row},
                       {"ts", 1e6 * seconds(start - start_).count()},
                       {"dur", 1e6 * seconds(end - start).count()}});
  }

  cli::json take() {
    const std::scoped_lock lock(mutex_);
    start_ = now();
    return std::exchange(events_, cli::json::array());
  }

 private:
  std::vector<std::pair<std::string, moment>> open_;
  std::mutex mutex_;
  moment start_ = now();
  cli::json events_ = cli::json::array();
};

/// A link with added delay: it holds each tensor's packet for a while after it arrives.
class slow_link final : public transport {
 public:
  slow_link(std::shared_ptr<transport> inner, seconds delay, timeline& trace)
      : inner_(std::move(inner)),
        delay_(std::chrono::duration_cast<moment::duration>(delay)),
        trace_(trace),
        held_(size()) {}

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void send(int to, std::shared_ptr<const packet> bytes) override { inner_->send(to, std::move(bytes)); }
  bool keep_sending() override { return inner_->keep_sending(); }

  ~slow_link() override {
    if (is_abandoned()) inner_->abandon();
  }

  std::optional<packet> poll(int from) override {
    auto& held = held_[from];
    // What follows a farewell is the next job's.
    while (held.empty() || !is(held.back().second, topic::farewell)) {
      std::optional<packet> next = inner_->poll(from);
      if (!next) break;
      const bool is_tensor = is(*next, topic::tensors);
      if (is_tensor) trace_.add("in flight", 1 + (count_++ % 2), now(), now() + delay_);
      held.emplace_back(is_tensor ? now() + delay_ : now(), *std::move(next));
    }
    if (held.empty() || now() < held.front().first) return std::nullopt;
    packet next = std::move(held.front().second);
    held.pop_front();
    return next;
  }

 private:
  static bool is(const packet& bytes, topic about) { return bytes.back() == static_cast<std::byte>(about); }

  std::shared_ptr<transport> inner_;
  moment::duration delay_;
  timeline& trace_;
  std::vector<std::deque<std::pair<moment, packet>>> held_;
  int count_ = 0;
};

std::optional<language_model> load_shape(const parallel_options& split, load_options options) {
  const config file = config::from_text(cli::shapes().at("llama-3.2-1b").dump(), "shape");
  options.backend = backend_choice::cpu;
  options.threads = 1;
  return load_parallel(file, random_weights(inspect(file).weights), split, options);
}

struct step_time {
  double total = std::numeric_limits<double>::infinity();
  cli::json trace = {};
};

/// The quickest of some steps of `sequences` with `tokens` each. Only rank 0's has a meaning.
step_time time_step(const std::shared_ptr<transport>& ranks, bool overlaps, seconds delay, int sequences,
                    int tokens) {
  timeline trace;
  auto llm = load_shape({.ranks = std::make_shared<slow_link>(ranks, delay, trace),
                         .tensor = ranks->size(),
                         .overlap = overlaps},
                        {.max_context = 64, .cache_tokens = 64 * sequences, .ranges = &trace});
  step_time best;
  if (!llm) return best;
  const std::unique_ptr<model> runner = std::move(*llm).take_model();
  std::vector<int> numbers(std::max(sequences, tokens));
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<chunk> chunks(sequences);
  for (int i = 0; i < sequences; ++i) chunks[i] = {std::span(numbers).first(tokens), 0, {&numbers[i], 1}};
  for (int run = 0; run < 7; ++run) {
    trace.take();
    const moment start = now();
    runner->submit(chunks);
    runner->wait();
    if (const double total = seconds(now() - start).count(); total < best.total) best = {total, trace.take()};
  }
  return best;
}

void measure_overlap(const std::shared_ptr<transport>& ranks, int sequences, int tokens, seconds delay,
                     const std::string& trace_file = {}) {
  const auto time = [&](bool overlaps, seconds added) {
    return time_step(ranks, overlaps, added, sequences, tokens);
  };
  const double plain = time(false, {}).total;
  const double delayed = time(false, delay).total;
  const double halved = time(true, {}).total;
  const step_time both = time(true, delay);
  if (ranks->rank() > 0) return;
  double in_flight = 0;
  double waiting = 0;
  for (const cli::json& event : both.trace) {
    if (event["name"] == "in flight") in_flight += event["dur"].get<double>();
    if (event["name"] == "finish_transfer") waiting += event["dur"].get<double>();
  }
  fmt::print("{} x {} tokens; ms a step without and with {} ms of delay\n", sequences, tokens,
             1e3 * delay.count());
  fmt::print("  whole batch {:8.1f} {:8.1f}\n  overlapped  {:8.1f} {:8.1f}\n", 1e3 * plain, 1e3 * delayed,
             1e3 * halved, 1e3 * both.total);
  fmt::print("  hidden: {:.0f}% of the time that the delay adds, or {:.0f}% after the cost of halving\n",
             100 * (1 - ((both.total - halved) / (delayed - plain))),
             100 * (delayed - both.total) / (delayed - plain));
  fmt::print("  in the trace: {:.1f} ms in flight, {:.1f} ms in finish_transfer\n", in_flight / 1e3,
             waiting / 1e3);
  if (!trace_file.empty()) cli::write_file(trace_file, cli::json{{"traceEvents", both.trace}}.dump());
}

/// Fills the cache in steps of the default size. Rank 0 prints its plan, which is like the others'.
void measure_memory(const std::shared_ptr<transport>& ranks, int stages) {
  constexpr int context = 2048;
  constexpr double mib = 1 << 20;
  if (auto llm = load_shape({.ranks = ranks, .tensor = ranks->size() / stages, .pipeline = stages},
                            {.max_context = context, .cache_tokens = context})) {
    llm->generate(std::vector<token_id>(context - 8, 1), {.max_tokens = 8, .ignore_eos = true});
    const memory_need& need = llm->info().memory;
    fmt::print("rank 0 holds {:.0f} MiB of weights and {:.0f} MiB of cache\n",
               static_cast<double>(need.weight_bytes) / mib, static_cast<double>(need.cache_bytes) / mib);
  }
  rusage used{};
  getrusage(RUSAGE_SELF, &used);
  fmt::print("rank {} peaked at {} MiB\n", ranks->rank(), used.ru_maxrss / 1024);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  require(!words.empty() && (words[0] == "overlap" || words[0] == "memory"),
          "usage: benchmark_parallel overlap [TRACE.json] | memory [STAGES]");
  const auto ranks = std::make_shared<mpi_transport>();
  if (words[0] == "overlap") {
    // Half a batch's attention, the shortest stage, takes about as long as the first delay.
    measure_overlap(ranks, 4, 64, seconds(0.003), words.size() > 1 ? words[1] : "");
    measure_overlap(ranks, 4, 64, seconds(0.010));
    measure_overlap(ranks, 16, 1, seconds(0.001));
  }
  if (words[0] == "memory") measure_memory(ranks, words.size() > 1 ? std::max(1, std::stoi(words[1])) : 1);
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
