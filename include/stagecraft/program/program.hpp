#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "stagecraft/program/state.hpp"

/// Programs of several calls to a model. See docs/programs.md.
namespace stagecraft {

namespace detail {

/// All are checked before any runs.
inline std::vector<std::shared_ptr<execution>> plan_runs(program_backend& backend,
                                                         const program_signature& signature,
                                                         std::span<const program_arguments> batch,
                                                         const reply_settings& defaults) {
  std::vector<std::shared_ptr<execution>> runs;
  for (const program_arguments& given : batch) {
    try {
      runs.push_back(std::make_shared<execution>(backend, signature.with(given), defaults));
    } catch (const error& problem) {
      if (batch.size() == 1) throw;
      fail("input {} of {}: {}", runs.size() + 1, batch.size(), problem.what());
    }
  }
  return runs;
}

/// Has the back end compute the nodes that every run starts with. A failure is left for the runs to meet.
inline void cache_prefix(program_backend& backend, const std::vector<program_node>& prefix) {
  const auto run = std::make_shared<execution>(backend, program_arguments(), reply_settings{.max_tokens = 1});
  for (const program_node& node : prefix) run->add(node);
  const auto next = static_cast<int>(prefix.size());
  if (run->text(next - 1).size() > 64)
    run->add({.kind = program_node::form::gen, .id = next, .previous = next - 1});
  run->wait();
}

}  // namespace detail

/// A program's graph, for one back end, which must outlive it. Running it starts no thread.
class compiled_program {
 public:
  static constexpr std::size_t most_runs_at_once = 1024;
  static constexpr std::size_t most_requests_at_once = 8192;

  [[nodiscard]] const program_graph& graph() const { return graph_; }

  [[nodiscard]] program_result run(const program_arguments& arguments = {},
                                   const reply_settings& defaults = {}) const {
    return run_batch({&arguments, 1}, defaults).front();
  }

  [[nodiscard]] std::vector<program_result> run_batch(std::span<const program_arguments> batch,
                                                      const reply_settings& defaults = {}) const {
    const auto runs = detail::plan_runs(*backend_, signature_, batch, defaults);
    if (runs.size() > 1) detail::cache_prefix(*backend_, prefix_);
    std::vector<program_result> results;
    std::size_t requests = 1;
    for (const program_node& node : graph_.nodes())
      requests += node.kind == program_node::form::gen ? 1 : node.choices.size();
    const std::size_t together =
        std::clamp<std::size_t>(most_requests_at_once / requests, 1, most_runs_at_once);
    for (std::size_t i = 0; i < runs.size(); ++i) {
      if (i >= together) runs[i - together]->wait();
      for (const program_node& node : graph_.nodes()) runs[i]->add(node);
      results.emplace_back(runs[i], outline_);
    }
    for (const auto& one : runs) one->wait();
    return results;
  }

 private:
  friend class program;

  compiled_program(const detail::recording& traced, const detail::stream_outline& outline)
      : backend_(&traced.backend),
        signature_(traced.signature),
        prefix_(traced.prefix),
        outline_(outline),
        graph_(traced.nodes, outline.last) {}

  program_backend* backend_;
  detail::program_signature signature_;
  std::vector<program_node> prefix_;
  detail::stream_outline outline_;
  program_graph graph_;
};

/// A function that appends to a state, with the names of its arguments.
class program {
 public:
  program(std::set<std::string> arguments, std::function<void(program_state&)> body)
      : signature_{std::move(arguments)}, body_(std::move(body)) {}

  /// A copy in which these override the caller's.
  [[nodiscard]] program bind(const program_arguments& arguments) const {
    program copy = *this;
    for (const auto& [name, value] : arguments) {
      signature_.require_known(name);
      copy.signature_.bound[name] = value;
    }
    return copy;
  }

  /// Calls the body once, without the model. Throws if it reads what only a run can know.
  [[nodiscard]] compiled_program compile(program_backend& backend) const {
    detail::recording traced{backend, signature_};
    program_state state(traced, nullptr);
    body_(state);
    return {traced, state.outline()};
  }

  /// Calls the body on this thread, and waits for all its streams.
  [[nodiscard]] program_result run(program_backend& backend, const program_arguments& arguments = {},
                                   const reply_settings& defaults = {}) const {
    return run_batch(backend, {&arguments, 1}, defaults).front();
  }

  /// A body may wait, so bodies run on up to `threads` threads: by default 16 for each core, and at least 96.
  [[nodiscard]] std::vector<program_result> run_batch(program_backend& backend,
                                                      std::span<const program_arguments> batch,
                                                      const reply_settings& defaults = {},
                                                      std::size_t threads = 0) const {
    const auto runs = detail::plan_runs(backend, signature_, batch, defaults);
    if (runs.size() > 1) detail::cache_prefix(backend, trace_prefix(backend));
    if (threads == 0) threads = std::max(96U, 16 * std::thread::hardware_concurrency());
    std::vector<program_result> results(runs.size(), {nullptr, {}});
    std::atomic<std::size_t> next = 0;
    const auto work = [&] {
      for (std::size_t i = next++; i < runs.size(); i = next++) results[i] = interpret(backend, runs[i]);
    };
    std::vector<std::future<void>> workers;
    while (workers.size() + 1 < std::min(threads, runs.size()))
      workers.push_back(std::async(std::launch::async, work));
    work();
    for (std::future<void>& worker : workers) worker.get();
    return results;
  }

 private:
  std::exception_ptr try_body(program_state& state) const {
    try {
      body_(state);
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  program_result interpret(program_backend& backend, const std::shared_ptr<detail::execution>& run) const {
    detail::recording shared{backend, signature_};
    program_state state(shared, run);
    const std::exception_ptr failure = try_body(state);
    run->wait();
    return {run, state.outline(), failure};
  }

  /// As far as the body can be traced.
  std::vector<program_node> trace_prefix(program_backend& backend) const {
    detail::recording traced{backend, signature_};
    program_state state(traced, nullptr);
    try_body(state);
    return traced.prefix;
  }

  detail::program_signature signature_;
  std::function<void(program_state&)> body_;
};

}  // namespace stagecraft
