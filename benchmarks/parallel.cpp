// Usage: mpirun -n 2 benchmark_parallel overlap [TRACE.json]
//        mpirun -n N benchmark_parallel memory [STAGES]
// The figures of docs/parallel.md that need several processes, at the Llama 3.2 1B shape on the CPU.
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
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
  /// For each overlapped step, the ms that it spent finishing transfers: waiting, and adding.
  std::vector<double> waits;

  void push(const std::string& name) override {
    if (name == "a0") waits.push_back(0);
    open_.emplace_back(name, now());
  }
  void pop() noexcept override {
    const auto& [name, start] = open_.back();
    add(name, 0, start, now());
    if (name == "finish_transfer") waits.back() += 1e3 * seconds(now() - start).count();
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

/// A link with added delay, on one machine: it holds each tensor's packet until a while after it was sent. A
/// stamp goes ahead with the time, and with the delay that rank 0 has set.
class slow_link final : public transport {
 public:
  slow_link(std::shared_ptr<transport> inner, timeline& trace)
      : inner_(std::move(inner)), trace_(trace), held_(size()), sent_(size()) {}

  /// Between steps.
  void set_delay(seconds delay) { delay_ = std::chrono::duration_cast<moment::duration>(delay); }

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void send(int to, std::shared_ptr<const packet> bytes) override {
    if (is(*bytes, topic::tensors) || is(*bytes, topic::control))
      inner_->send(to,
                   std::make_shared<packet>(packet_writer().put(now()).put(delay_.load()).put(stamp).take()));
    inner_->send(to, std::move(bytes));
  }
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
      if (is(*next, stamp)) {
        packet_reader fields(*std::move(next));
        sent_[from] = fields.get<moment>();
        if (from == 0) delay_ = fields.get<moment::duration>();
        continue;
      }
      const bool is_tensor = is(*next, topic::tensors);
      const moment due = is_tensor ? sent_[from] + delay_.load() : now();
      if (is_tensor) trace_.add("in flight", 1 + (count_++ % 2), sent_[from], due);
      held.emplace_back(due, *std::move(next));
    }
    if (held.empty() || now() < held.front().first) return std::nullopt;
    packet next = std::move(held.front().second);
    held.pop_front();
    return next;
  }

 private:
  static constexpr std::byte stamp{0xff};  ///< In a topic's place.

  static bool is(const packet& bytes, auto about) { return bytes.back() == static_cast<std::byte>(about); }

  std::shared_ptr<transport> inner_;
  std::atomic<moment::duration> delay_{};
  timeline& trace_;
  std::vector<std::deque<std::pair<moment, packet>>> held_;
  std::vector<moment> sent_;  ///< From each rank's last stamp.
  int count_ = 0;
};

std::optional<language_model> load_shape(const parallel_options& split, load_options options) {
  const config file = config::from_text(cli::shapes().at("llama-3.2-1b").dump(), "shape");
  options.backend = backend_choice::cpu;
  options.threads = 1;
  return load_parallel(file, random_weights(inspect(file).weights), split, options);
}

struct step_case {
  int sequences;
  int tokens;
  double delay_ms;
};

/// Those without a delay come first. Half a batch's attention, the shortest stage, takes a few ms.
constexpr std::array cases{step_case{4, 64, 0}, step_case{4, 64, 3}, step_case{4, 64, 10},
                           step_case{16, 1, 0}, step_case{16, 1, 1}};

/// The quickest step of a case.
struct timed_case {
  double ms = std::numeric_limits<double>::infinity();
  cli::json trace = {};
  double waiting_ms =
      0;  ///< The median over all its steps, on the rank that waits least and so sets the pace.
};

/// The cases take turns, so that a drift in speed reaches all alike. Only rank 0's results have a meaning.
std::vector<timed_case> time_cases(const std::shared_ptr<transport>& ranks, bool overlaps, int runs) {
  timeline trace;
  std::vector<timed_case> timed(cases.size());
  const auto link = std::make_shared<slow_link>(ranks, trace);
  if (auto llm = load_shape({.ranks = link, .tensor = ranks->size(), .overlap = overlaps},
                            {.max_context = 64, .cache_tokens = 64 * 16, .ranges = &trace})) {
    const std::unique_ptr<model> runner = std::move(*llm).take_model();
    std::array<int, 64> numbers{};
    std::iota(numbers.begin(), numbers.end(), 0);
    for (std::size_t turn = 0; turn < runs * cases.size(); ++turn) {
      const auto [sequences, tokens, delay_ms] = cases.at(turn % cases.size());
      std::vector<chunk> chunks(sequences);
      for (int i = 0; i < sequences; ++i)
        chunks[i] = {std::span(numbers).first(tokens), 0, {&numbers.at(i), 1}};
      link->set_delay(seconds(delay_ms / 1e3));
      trace.take();
      const moment start = now();
      runner->submit(chunks);
      runner->wait();
      timed_case& best = timed[turn % cases.size()];
      if (const double ms = 1e3 * seconds(now() - start).count(); ms < best.ms) best = {ms, trace.take()};
    }
  }
  if (!overlaps) return timed;
  MPI_Allreduce(MPI_IN_PLACE, trace.waits.data(), static_cast<int>(trace.waits.size()), MPI_DOUBLE, MPI_MIN,
                MPI_COMM_WORLD);
  for (std::size_t i = 0; i < cases.size(); ++i) {
    std::vector<double> own(runs);
    for (int run = 0; run < runs; ++run) own[run] = trace.waits.at((run * cases.size()) + i);
    std::ranges::sort(own);
    timed[i].waiting_ms = own[runs / 2];
  }
  return timed;
}

/// The least that a delay can add to an overlapped step: where the other half's stage is shorter than the
/// delay, the rank must wait. `trace` is of a step without one.
double unavoidable_ms(const cli::json& trace, double delay_ms) {
  double clock = 0;
  double waited = 0;
  std::array<double, 2> arrives{};
  for (const cli::json& event : trace) {
    const auto name = event["name"].get<std::string>();
    if (name.find_first_not_of("0123456789", 1) != std::string::npos) continue;  // Not a0, b0, a1, ...
    double& own = arrives.at(name.front() - 'a');
    waited += std::max(own - clock, 0.0);
    clock = std::max(own, clock) + (event["dur"].get<double>() / 1e3);
    own = clock + delay_ms;
  }
  return waited;
}

/// A step's time drifts by more than the delays add, so what is hidden is judged by the time spent waiting.
/// The trace is of the first case with a delay.
void measure_overlap(const std::shared_ptr<transport>& ranks, const std::string& trace_file) {
  const std::vector<timed_case> whole = time_cases(ranks, false, 5);
  const std::vector<timed_case> halved = time_cases(ranks, true, 9);
  if (ranks->rank() > 0) return;
  const auto transfers =
      std::ranges::count_if(whole[0].trace,
                            [](const cli::json& event) { return event["name"] == "in flight"; }) /
      (ranks->size() - 1);
  for (std::size_t i = 0, plain = 0; i < cases.size(); ++i) {
    const auto [sequences, tokens, delay_ms] = cases.at(i);
    if (delay_ms == 0) plain = i;
    if (delay_ms == 0) continue;
    const double delays = static_cast<double>(transfers) * delay_ms;
    const double hideable = delays - unavoidable_ms(halved[plain].trace, delay_ms);
    const double hidden = delays - (halved[i].waiting_ms - halved[plain].waiting_ms);
    fmt::print("{} x {} tokens; ms a step without and with {} ms of delay\n", sequences, tokens, delay_ms);
    fmt::print("  whole batch {:8.1f} {:8.1f}\n", whole[plain].ms, whole[i].ms);
    fmt::print("  overlapped  {:8.1f} {:8.1f}\n", halved[plain].ms, halved[i].ms);
    fmt::print("  its waiting {:8.1f} {:8.1f}\n", halved[plain].waiting_ms, halved[i].waiting_ms);
    fmt::print("  of {:.0f} ms of delays there is compute to hide {:.0f}, and {:.0f} are hidden: {:.0f}%\n",
               delays, hideable, hidden, 100 * hidden / hideable);
  }
  if (!trace_file.empty()) cli::write_file(trace_file, cli::json{{"traceEvents", halved[1].trace}}.dump());
}

/// Fills the cache in steps of the default size, and then scores as many tokens. Rank 0 prints its plan,
/// which is like the others'.
void measure_memory(const std::shared_ptr<transport>& ranks, int stages) {
  constexpr int context = 2048;
  constexpr double mib = 1 << 20;
  const auto peak_mib = [] {
    rusage used{};
    getrusage(RUSAGE_SELF, &used);
    return used.ru_maxrss / 1024;
  };
  if (auto llm = load_shape({.ranks = ranks, .tensor = ranks->size() / stages, .pipeline = stages},
                            {.max_context = context, .cache_tokens = context})) {
    llm->generate(std::vector<token_id>(context - 8, 1), {.max_tokens = 8, .ignore_eos = true});
    const memory_need& need = llm->info().memory;
    fmt::print(
        "rank 0 holds {:.0f} MiB of weights and {:.0f} MiB of cache, and peaked at {} MiB before scoring\n",
        static_cast<double>(need.weight_bytes) / mib, static_cast<double>(need.cache_bytes) / mib,
        peak_mib());
    const moment start = now();
    llm->score(std::vector<token_id>(context - 8, 2));
    fmt::print("scoring took {:.1f} s\n", seconds(now() - start).count());
  }
  fmt::print("rank {} peaked at {} MiB\n", ranks->rank(), peak_mib());
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  require(!words.empty() && (words[0] == "overlap" || words[0] == "memory"),
          "usage: benchmark_parallel overlap [TRACE.json] | memory [STAGES]");
  const auto ranks = std::make_shared<mpi_transport>();
  if (words[0] == "overlap") measure_overlap(ranks, words.size() > 1 ? words[1] : "");
  if (words[0] == "memory") measure_memory(ranks, words.size() > 1 ? std::max(1, std::stoi(words[1])) : 1);
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
