#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "stagecraft/engine/runner.hpp"

namespace cli {

/// What `/metrics` shows. Any thread may call it.
class metrics {
 public:
  void count_response(int status) {
    const std::scoped_lock lock(mutex_);
    ++responses_[status];
  }

  void count_request(const stagecraft::generation& result, std::chrono::duration<double> time) {
    const std::scoped_lock lock(mutex_);
    ++finishes_[name_of(result.finish)];
    prompt_tokens_ += result.usage.prompt_tokens;
    cached_tokens_ += result.usage.cached_tokens;
    completion_tokens_ += result.usage.completion_tokens;
    ++durations_[std::ranges::lower_bound(bucket_seconds, time.count()) - bucket_seconds.begin()];
    total_seconds_ += time.count();
  }

  /// In Prometheus's text format.
  [[nodiscard]] std::string text(const stagecraft::engine_stats& engine, int pages) const {
    std::string out;
    const auto declare = [&](std::string_view name, std::string_view type, std::string_view help) {
      out += fmt::format("# HELP stagecraft_{0} {2}\n# TYPE stagecraft_{0} {1}\n", name, type, help);
    };
    const auto add = [&](std::string_view name, std::uint64_t value, std::string_view help) {
      declare(name, name.ends_with("_total") ? "counter" : "gauge", help);
      out += fmt::format("stagecraft_{} {}\n", name, value);
    };
    add("requests_live", engine.requests, "Prompts that have not ended.");
    add("sequences_running", engine.running, "Sequences that hold pages.");
    add("sequences_waiting", engine.waiting, "Sequences that wait for their turn.");
    add("cache_pages", pages, "Pages of the KV cache.");
    add("cache_pages_used", engine.used_pages, "Pages that sequences hold.");
    add("steps_total", engine.steps, "Steps of the model.");
    add("preemptions_total", engine.preemptions, "Times that a sequence lost its pages.");
    add("drafted_tokens_total", engine.speculation.drafted_tokens, "Guesses that the model has checked.");
    add("accepted_tokens_total", engine.speculation.accepted_tokens, "Of those, the ones that were right.");
    add("drafter_failures_total", engine.speculation.failures, "Steps whose drafter threw an error.");
    const std::scoped_lock lock(mutex_);
    add("prompt_tokens_total", prompt_tokens_, "Tokens of the prompts that have ended.");
    add("cached_tokens_total", cached_tokens_, "Of those, the ones found in the cache.");
    add("completion_tokens_total", completion_tokens_, "Tokens made for the prompts that have ended.");
    declare("http_responses_total", "counter", "Responses by status.");
    for (const auto& [status, count] : responses_)
      out += fmt::format("stagecraft_http_responses_total{{status=\"{}\"}} {}\n", status, count);
    declare("requests_total", "counter", "Prompts by how they ended.");
    for (const auto& [finish, count] : finishes_)
      out += fmt::format("stagecraft_requests_total{{finish_reason=\"{}\"}} {}\n", finish, count);
    declare("request_seconds", "histogram", "Time from a prompt's submission to its end.");
    std::uint64_t count = 0;
    for (std::size_t i = 0; i < durations_.size(); ++i) {
      out += fmt::format("stagecraft_request_seconds_bucket{{le=\"{}\"}} {}\n",
                         i < bucket_seconds.size() ? fmt::to_string(bucket_seconds[i]) : "+Inf",
                         count += durations_[i]);
    }
    return out + fmt::format("stagecraft_request_seconds_sum {}\nstagecraft_request_seconds_count {}\n",
                             total_seconds_, count);
  }

 private:
  static constexpr std::array bucket_seconds{0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0};

  mutable std::mutex mutex_;
  std::map<int, std::uint64_t> responses_;
  std::map<std::string_view, std::uint64_t> finishes_;
  std::uint64_t prompt_tokens_ = 0;
  std::uint64_t cached_tokens_ = 0;
  std::uint64_t completion_tokens_ = 0;
  std::array<std::uint64_t, bucket_seconds.size() + 1> durations_{};
  double total_seconds_ = 0;
};

}  // namespace cli
