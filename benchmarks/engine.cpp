// Times the engine under load, with random weights. Usage: benchmark_engine steps|busy|overload|scheduling
// SHAPE
#include <cuda_runtime.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <exception>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "../examples/cli/shapes.hpp"
#include "../tests/support/forwarding_model.hpp"
#include "stagecraft/api/load.hpp"
#include "stagecraft/kernels/cuda/runtime.cuh"

namespace {

using namespace stagecraft;
using cuda_kernels::check;
using steady = std::chrono::steady_clock;

double seconds_since(steady::time_point start) {
  return std::chrono::duration<double>(steady::now() - start).count();
}

language_model load_shape(const std::string& shape, load_options options = {}) {
  options.backend = backend_choice::cuda;
  return load_random(config::from_text(cli::shapes().at(shape).dump(), shape), options);
}

/// Passes steps to a model, and calls `mark` before and after it queues each.
class marked_model : public test::forwarding_model {
 public:
  marked_model(std::unique_ptr<model> inner, std::function<void()> mark)
      : forwarding_model(std::move(inner)), mark_(std::move(mark)) {}

  void submit(std::span<const chunk> chunks) override {
    mark_();
    forwarding_model::submit(chunks);
    mark_();
  }

 private:
  std::function<void()> mark_;
};

/// Distinct prompts of 16 to 2,048 tokens and replies of 16 to 512, both log-uniform, sampled with top-p.
class traffic {
 public:
  /// One prompt in every `long_every` has 30,000 tokens.
  traffic(int vocabulary, int long_every) : vocabulary_(vocabulary), long_every_(long_every) {}

  std::vector<token_id> prompt() {
    std::vector<token_id> ids(++count_ % long_every_ == 0 ? 30000 : length(2048));
    for (token_id& id : ids) id = static_cast<token_id>(random_() % vocabulary_);
    return ids;
  }
  generate_options options() {
    return {.max_tokens = length(512), .temperature = 0.8F, .top_p = 0.9F, .ignore_eos = true};
  }

 private:
  int length(int most) {
    return static_cast<int>(16 * std::pow(most / 16.0, std::uniform_real_distribution()(random_)));
  }

  int vocabulary_;
  int long_every_;
  int count_ = 0;
  std::mt19937 random_{static_cast<unsigned>(long_every_)};
};

/// The time of a step by its size, to show that no size falls off a cliff.
void time_steps(const std::string& shape) {
  const std::unique_ptr<model> runner =
      load_shape(shape, {.max_context = 4096, .max_batch_tokens = 4096}).take_model();
  std::vector<int> pages(runner->info().limits.pages);
  std::iota(pages.begin(), pages.end(), 0);
  const std::vector<token_id> ids = [&] {
    std::vector<token_id> all(4096);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }();
  const auto milliseconds = [&](const std::vector<chunk>& chunks) {
    std::vector<double> times(14);
    runner->submit(chunks);
    for (double& time : times) {
      const steady::time_point start = steady::now();
      runner->submit(chunks);
      runner->wait();
      time = seconds_since(start) * 1e3;
    }
    runner->wait();
    std::ranges::sort(times);
    return times[times.size() / 2];
  };
  std::cout << "steps " << shape << "\n  one prompt, tokens:ms";
  for (const int tokens : {1, 2, 8, 9, 17, 33, 64, 65, 100, 129, 200, 257, 300, 513, 1000, 2048, 3000, 4096})
    std::cout << fmt::format(" {}:{:.2f}", tokens, milliseconds({{std::span(ids).first(tokens), 0, pages}}));
  std::cout << "\n  decode at context 128, sequences:ms";
  for (const int sequences : {1, 2, 8, 9, 17, 33, 64, 65, 100, 129, 200, 256}) {
    std::vector<chunk> chunks(sequences);
    for (int i = 0; i < sequences; ++i) chunks[i] = {{&ids[i], 1}, 127, std::span(pages).subspan(2UL * i)};
    std::cout << fmt::format(" {}:{:.2f}", sequences, milliseconds(chunks));
  }
  std::cout << '\n';
}

/// The share of the time that lies between the events before and after each step.
void time_busy(const std::string& shape) {
  const cuda_kernels::owned_stream stream = cuda_kernels::make_stream();
  std::vector<cuda_kernels::owned_event> marks;
  const auto mark = [&] {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "creating an event");
    check(cudaEventRecord(marks.emplace_back(event).get(), stream.get()), "timing");
  };
  engine llm(std::make_unique<marked_model>(load_shape(shape, {.stream = stream.get()}).take_model(), mark));
  traffic requests(llm.info().vocab_size, 1 << 30);
  std::vector<request_handle> handles;
  handles.reserve(2000);
  for (int i = 0; i < 2000; ++i) handles.push_back(llm.submit(requests.prompt(), requests.options()));
  for (request_handle& handle : handles) handle.get();
  std::move(llm).take_model();
  const auto between = [&](std::size_t first, std::size_t second) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, marks[first].get(), marks[second].get()), "timing");
    return double{milliseconds};
  };
  double busy = 0;
  for (std::size_t i = 0; i < marks.size(); i += 2) busy += between(i, i + 1);
  const double all = between(0, marks.size() - 1);
  std::cout << fmt::format("busy {}: {:.1f}% of {:.1f} s, over {} steps; target 97%\n", shape,
                           100 * busy / all, all / 1e3, marks.size() / 2);
}

struct load_result {
  double tokens_per_second = 0;
  double requests_per_second = 0;
  std::vector<float> gaps;  ///< Between a request's tokens, in milliseconds.
  int backlog = 0;
};

/// Submits whenever `is_due(submitted, seconds)`. Tokens count once, prompts at their first reply token, from
/// the second second on.
load_result offer(engine& llm, traffic& requests, double seconds,
                  const std::function<bool(int, double)>& is_due) {
  load_result result;
  std::mutex mutex;
  const steady::time_point start = steady::now();
  std::vector<request_handle> handles;
  while (seconds_since(start) < seconds) {
    if (!is_due(static_cast<int>(handles.size()), seconds_since(start))) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      continue;
    }
    const std::vector<token_id> prompt = requests.prompt();
    generate_options options = requests.options();
    options.on_token = [&, size = static_cast<double>(prompt.size()), last = -1.0](std::size_t,
                                                                                   token_id) mutable {
      const double now = seconds_since(start);
      const double before = std::exchange(last, now);
      if (now < 1 || now > seconds) return;
      const std::scoped_lock lock(mutex);
      result.tokens_per_second += (before < 0 ? size + 1 : 1) / (seconds - 1);
      if (before < 0) result.requests_per_second += 1 / (seconds - 1);
      if (before >= 0) result.gaps.push_back(static_cast<float>((now - before) * 1e3));
    };
    handles.push_back(llm.submit(prompt, options));
  }
  result.backlog = llm.stats().requests;
  for (const request_handle& handle : handles) handle.abort();
  for (request_handle& handle : handles) handle.get();
  std::ranges::sort(result.gaps);
  return result;
}

void time_overload(const std::string& shape) {
  language_model llm = load_shape(shape);
  traffic requests(llm.info().vocab_size, 200);
  const load_result peak = offer(llm, requests, 12, [&](int, double) {
    return llm.stats().requests < llm.info().limits.sequences + 32;
  });
  const load_result over = offer(llm, requests, 60, [&](int submitted, double seconds) {
    return submitted < 2 * peak.requests_per_second * seconds;
  });
  std::cout << fmt::format(
      "overload {}: peak {:.0f} tokens/s; at twice its {:.0f} requests/s {:.0f} ({:.0f}%, target 90%), with "
      "{} left "
      "and {} preemptions; gaps: median {:.1f} ms, 99% {:.1f} ms (target 100), longest {:.0f} ms\n",
      shape, peak.tokens_per_second, peak.requests_per_second, over.tokens_per_second,
      100 * over.tokens_per_second / peak.tokens_per_second, over.backlog, llm.stats().preemptions,
      over.gaps[over.gaps.size() / 2], over.gaps[over.gaps.size() * 99 / 100], over.gaps.back());
}

/// The host's time for a step outside the model's own calls, by the length of the queue.
void time_scheduling(const std::string& shape) {
  std::cout << "scheduling " << shape << ", waiting requests:us a step";
  for (const int waiting : {1000, 10000}) {
    double inside = 0;
    class timed_model final : public marked_model {
     public:
      timed_model(std::unique_ptr<model> inner, double& total)
          : marked_model(std::move(inner), [] {}), total_(total) {}
      void submit(std::span<const chunk> chunks) override {
        const steady::time_point start = steady::now();
        marked_model::submit(chunks);
        total_ += seconds_since(start);
      }
      std::vector<output_result> wait() override {
        const steady::time_point start = steady::now();
        std::vector<output_result> results = marked_model::wait();
        total_ += seconds_since(start);
        return results;
      }

     private:
      double& total_;
    };
    engine llm(std::make_unique<timed_model>(load_shape(shape).take_model(), inside), {},
               {.background = false});
    traffic requests(llm.info().vocab_size, 1 << 30);
    constexpr int warm = 150;
    constexpr int timed = 200;
    double all = 0;
    for (int step = 0; step < warm + timed; ++step) {
      for (int i = llm.stats().waiting; i < waiting; ++i)
        llm.submit(requests.prompt(), requests.options()).future();
      if (step == warm) all = inside = 0;
      const steady::time_point start = steady::now();
      llm.step();
      all += seconds_since(start);
    }
    std::cout << fmt::format(" {}:{:.0f}", waiting, (all - inside) / timed * 1e6);
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(const std::string&)> parts{{"steps", time_steps},
                                                                  {"busy", time_busy},
                                                                  {"overload", time_overload},
                                                                  {"scheduling", time_scheduling}};
  require(argc == 3 && parts.contains(argv[1]),
          "usage: benchmark_engine steps|busy|overload|scheduling SHAPE");
  parts.at(argv[1])(argv[2]);
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
