#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "stagecraft/core/profiler.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

/// Times each group of operations, when given as `load_options::ranges`. Any thread may read it.
class op_profile final : public profiler {
 public:
  /// The trace keeps this many runs; the table counts all.
  static constexpr std::size_t most_traced = 200'000;

  /// All runs of the groups of one name, in steps with one token or with more.
  struct row {
    std::string group;
    bool one_token = false;
    std::size_t runs = 0;
    double seconds = 0;
    double bytes = 0;
  };

  void push(const std::string& /*name*/) override {}
  void pop() noexcept override {}
  [[nodiscard]] bool measures() const override { return true; }

  void measured(const group_measure& group) override {
    const std::scoped_lock lock(mutex_);
    auto found = std::ranges::find_if(rows_, [&](const row& one) {
      return one.group == group.name && one.one_token == (group.tokens == 1);
    });
    if (found == rows_.end()) found = rows_.insert(found, {std::string(group.name), group.tokens == 1});
    ++found->runs;
    found->seconds += group.seconds;
    found->bytes += static_cast<double>(group.bytes);
    if (runs_.size() < most_traced)
      runs_.push_back({found - rows_.begin(), group.tokens, group.seconds, group.bytes});
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    rows_.clear();
    runs_.clear();
  }

  /// The longest first.
  [[nodiscard]] std::vector<row> rows() const {
    const std::scoped_lock lock(mutex_);
    std::vector<row> sorted = rows_;
    std::ranges::sort(sorted, std::greater<>(), &row::seconds);
    return sorted;
  }

  [[nodiscard]] std::string table() const {
    const std::vector<row> all = rows();
    double total = 0;
    for (const row& one : all) total += one.seconds;
    std::string text = fmt::format("{:<36}{:>7}{:>9}{:>12}{:>8}{:>9}\n", "ops", "tokens", "runs", "us each",
                                   "share", "GB/s");
    for (const row& one : all) {
      text +=
          fmt::format("{:<36}{:>7}{:>9}{:>12.1f}{:>7.1f}%{:>9.1f}\n", one.group, one.one_token ? "1" : "more",
                      one.runs, 1e6 * one.seconds / static_cast<double>(one.runs), 100 * one.seconds / total,
                      one.bytes / one.seconds / 1e9);
    }
    return text;
  }

  /// The runs end to end, in the Trace Event format that Perfetto opens.
  [[nodiscard]] std::string trace() const {
    const std::scoped_lock lock(mutex_);
    std::string text = R"({"traceEvents":[)";
    double now = 0;
    for (const run& one : runs_) {
      const nlohmann::json event{{"name", rows_[one.group].group},
                                 {"ph", "X"},
                                 {"pid", 1},
                                 {"tid", 1},
                                 {"ts", 1e6 * now},
                                 {"dur", 1e6 * one.seconds},
                                 {"args", {{"tokens", one.tokens}, {"bytes", one.bytes}}}};
      text.append(&one == runs_.data() ? "\n" : ",\n").append(event.dump());
      now += one.seconds;
    }
    return text + "]}\n";
  }

 private:
  struct run {
    std::ptrdiff_t group;
    int tokens;
    double seconds;
    std::size_t bytes;
  };

  mutable std::mutex mutex_;
  std::vector<row> rows_;
  std::vector<run> runs_;
};

}  // namespace stagecraft
