// Usage: benchmark_shard [SHAPE [TENSOR_RANKS...]]
//        benchmark_shard overlap
// Times one tensor rank's steps with its transfers left out, and estimates the whole job's from them; or
// shows how much of a slow link two-batch overlap hides on a GPU.
#include <algorithm>
#include <chrono>
#include <exception>
#include <iostream>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "../examples/cli/shapes.hpp"
#include "stagecraft/api/load.hpp"

namespace {

using namespace stagecraft;

// Assumed of NCCL on H100s joined by NVLink. Neither was measured.
constexpr double transfer_seconds = 15e-6;
constexpr double bytes_per_second = 300e9;

/// Moves nothing, but stops the kernels before and after it from overlapping, as a real one does.
struct no_exchange final : exchange {
  void start(const transfer& /*moved*/, const any_step& on) override { on.link->stream(); }
  void finish(const transfer& /*moved*/, const any_step& /*on*/) override {}
};

/// Moves nothing either, but holds the host for as long as a link would take to carry the values.
struct slow_exchange final : exchange {
  double link_bytes_per_second = 0;  ///< 0 takes no time.

  void start(const transfer& moved, const any_step& on) override {
    std::byte first{};
    on.link->copy(&first, moved.values.data, 1);  // It waits for the values.
    if (link_bytes_per_second == 0) return;
    const auto bytes = moved.values.elements(on.batch->rows_of(moved.values)) * size_of(moved.values.type);
    const auto end = std::chrono::steady_clock::now() +
                     std::chrono::duration<double>(static_cast<double>(bytes) / link_bytes_per_second);
    while (std::chrono::steady_clock::now() < end) {
    }
  }
  void finish(const transfer& /*moved*/, const any_step& /*on*/) override {}
};

struct step_size {
  int sequences;
  int tokens;
  int cached;
};

/// With the model's queue kept full. The cache's values do not change the time.
double seconds_of(model& runner, const step_size& size, int steps) {
  const int pages = ceil_div(size.cached + size.tokens, runner.info().limits.page_tokens);
  std::vector<int> numbers(std::max(pages * size.sequences, size.tokens));
  std::iota(numbers.begin(), numbers.end(), 0);
  const std::span<const int> all(numbers);
  std::vector<chunk> chunks(size.sequences);
  for (int i = 0; i < size.sequences; ++i)
    chunks[i] = {all.first(size.tokens), size.cached, all.subspan(i * pages, pages)};
  const int depth = runner.info().queue_depth;
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < steps + depth; ++i) {
    if (i >= depth) runner.wait();
    if (i < steps) runner.submit(chunks);
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / steps;
}

void measure(const config& file, int ranks) {
  load_options options{.max_context = 2048, .cache_tokens = 32 * 1024, .max_sequences = 32};
  options.share = {.peers = std::make_shared<no_exchange>(), .tensor_ranks = ranks};
  const std::unique_ptr<model> runner = load_random(file, options).take_model();
  const bool on_gpu = runner->info().backend == cuda::name;
  const int sums = (2 * file.get<int>("num_hidden_layers")) + 1;
  for (const step_size size : {step_size{1, 1, 1023}, {32, 1, 1023}, {1, on_gpu ? 2048 : 64, 0}}) {
    seconds_of(*runner, size, on_gpu ? 8 : 1);
    const double own = seconds_of(*runner, size, on_gpu ? 16 : 1);
    // A ring's all-reduce sends each rank's tensor twice, less its own part; a gather, once.
    const double bytes = ((2.0 * sums * size.sequences * size.tokens * file.get<int>("hidden_size") * 2) +
                          (4.0 * size.sequences * runner->info().vocab_size)) *
                         (ranks - 1) / ranks;
    const double whole = own + ((sums + 1) * transfer_seconds) + (bytes / bytes_per_second);
    fmt::print("{} on {}: {:2} x {:4} tokens  shard {:8.2f} ms  estimate {:8.2f} ms, {:6.0f} tokens/s\n",
               ranks, runner->info().backend, size.sequences, size.tokens, 1e3 * own, 1e3 * whole,
               size.sequences * size.tokens / whole);
    std::fflush(stdout);
  }
}

void measure_overlap() {
  const config file = config::from_text(cli::shapes().at("llama-3.1-8b").dump(), "shape");
  const auto link = std::make_shared<slow_exchange>();
  fmt::print(
      "ms for 4 x 512 tokens on one of 2 ranks, with a link that takes no time and at 100 and 50 GB/s\n");
  for (const bool overlaps : {false, true}) {
    load_options options{.backend = backend_choice::cuda, .max_context = 512, .cache_tokens = 2048};
    options.eager = true;
    options.share = {.peers = link, .tensor_ranks = 2, .overlaps = overlaps};
    const std::unique_ptr<model> runner = load_random(file, options).take_model();
    fmt::print("  {:12}", overlaps ? "overlapped" : "whole batch");
    for (const double speed : {0.0, 100e9, 50e9}) {
      link->link_bytes_per_second = speed;
      seconds_of(*runner, {4, 512, 0}, 2);
      fmt::print("{:8.1f}", 1e3 * seconds_of(*runner, {4, 512, 0}, 8));
    }
    fmt::print("\n");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string name = argc > 1 ? argv[1] : "llama-3.1-70b";
  if (name == "overlap") {
    measure_overlap();
    return 0;
  }
  require(cli::shapes().contains(name), "there is no shape {}", name);
  std::vector<int> counts{8, 4, 2};
  if (argc > 2) counts.clear();
  for (int i = 2; i < argc; ++i)
    require_between("tensor ranks", counts.emplace_back(std::stoi(argv[i])), 1, 1024);
  for (const int ranks : counts) measure(config::from_text(cli::shapes().at(name).dump(), name), ranks);
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
