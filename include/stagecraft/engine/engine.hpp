#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/beam_job.hpp"
#include "stagecraft/engine/engine_loop.hpp"
#include "stagecraft/engine/forward_job.hpp"
#include "stagecraft/engine/sampling_job.hpp"

namespace stagecraft {

/// Some prompts of a batch failed while they ran. The message names the first.
class batch_error : public error {
 public:
  struct outcome {
    generation result;
    std::exception_ptr failure;
  };

  batch_error(const std::string& message, std::vector<outcome> all)
      : error(message), outcomes_(std::make_shared<std::vector<outcome>>(std::move(all))) {}

  /// One for each prompt, so that the others' results are not lost.
  [[nodiscard]] const std::vector<outcome>& outcomes() const { return *outcomes_; }

 private:
  std::shared_ptr<const std::vector<outcome>> outcomes_;
};

/// Runs many requests at once, on token ids. Any thread may call it, and so may a callback. Destroying it,
/// which a callback must not do, aborts the requests and waits for their callbacks. See docs/engine.md.
class engine {
 public:
  explicit engine(std::unique_ptr<model> source, std::vector<token_id> end_tokens = {},
                  const engine_options& options = {}, transcript_maker make_transcript = {},
                  const token_speller& spell = {}) {
    require_between("max_requests", options.max_requests, 1, 1 << 30);
    require_between("the number of end tokens", std::ssize(end_tokens), 0, request_limits::end_tokens);
    job_context context{source->info(), std::move(end_tokens), std::move(make_transcript),
                        options.prefix_caching};
    auto guesser = speculator::make(options.speculation, context.info, spell);
    loop_ = std::make_shared<engine_loop>(std::move(source), std::move(context), options, std::move(guesser));
  }
  engine(engine&&) noexcept = default;
  engine& operator=(engine&& other) noexcept {
    if (this == &other) return *this;
    if (loop_) loop_->close();
    loop_ = std::move(other.loop_);
    return *this;
  }
  ~engine() {
    if (loop_) loop_->close();
  }

  [[nodiscard]] const model_info& info() const { return loop_->context.info; }
  [[nodiscard]] const std::vector<token_id>& end_tokens() const { return loop_->context.end_tokens; }
  [[nodiscard]] engine_stats stats() const { return loop_->stats(); }
  /// Why it takes no more requests, if its model has failed.
  [[nodiscard]] std::optional<std::string> problem() const { return loop_->problem(); }

  /// Whether it has a background loop.
  [[nodiscard]] bool runs_by_itself() const { return loop_->runs_by_itself(); }

  /// Queues a request and returns at once. Throws if it is invalid, `queue_full` or `engine_stopped`.
  request_handle submit(std::span<const token_id> prompt, const generate_options& options = {}) {
    check(options);
    check_prompt(prompt, std::min(options.max_tokens, 1), info());
    return request_handle(enqueue(loop_, prompt, options, 0,
                                  options.has_callbacks() ? loop_->callback_thread() : nullptr, true));
  }

  /// Does nothing if no live request has this id.
  void abort(const std::string& id) { loop_->abort(id); }

  /// Runs one step and its callbacks, for an engine without a background loop. False when no work is left.
  bool step() {
    require(!runs_by_itself(),
            "step: this engine has a background loop; load it with engine.background = false");
    return loop_->step();
  }

  /// Starts the background loop.
  void start() { loop_->start(); }

  /// Waits for the result. Callbacks run on the calling thread.
  generation generate(std::span<const token_id> prompt, const generate_options& options = {}) {
    const std::vector<token_id> ids(prompt.begin(), prompt.end());
    return std::move(generate_batch({&ids, 1}, options).front());
  }

  /// Results are in the order of the prompts, and each is what its prompt gives alone. All are checked before
  /// any runs. Callbacks run on the calling thread, and an exception from one ends the call.
  std::vector<generation> generate_batch(std::span<const std::vector<token_id>> prompts,
                                         const generate_options& options = {}) {
    check_batch(prompts, options);
    const std::shared_ptr<engine_loop> loop = loop_;  // Another thread may destroy the engine meanwhile.
    batch_call call(options, prompts.size());
    const std::size_t window = std::max(1, 4 * info().limits.sequences / options.n);
    const auto post = [tasks = call.tasks](std::function<void()> task) { tasks->post(std::move(task)); };
    for (std::size_t next = 0; !call.live.empty() || (next < prompts.size() && !call.interruption);) {
      try {
        for (; next < prompts.size() && call.live.size() < window && !call.interruption; ++next)
          call.live[next] = enqueue(loop, prompts[next], call.options, next, post, false);
      } catch (...) {
        call.interrupt();
      }
      if (!call.live.empty() && !call.tasks->run() && !help(*loop)) call.tasks->wait();
    }
    return call.finish();
  }

  /// Runs a text once. Returns its logits and the tapped keys at `positions`, or at all of them.
  forward_result forward(std::span<const token_id> ids, std::vector<tap> taps = {},
                         std::vector<int> positions = {}) {
    check_prompt(ids, 0, info());
    if (positions.empty()) {
      positions.resize(ids.size());
      std::iota(positions.begin(), positions.end(), 0);
    }
    for (const int position : positions) require_between("a position", position, 0, std::ssize(ids) - 1);
    std::ranges::sort(positions);
    positions.erase(std::unique(positions.begin(), positions.end()), positions.end());
    const auto result = std::make_shared<forward_result>();
    result->positions = std::move(positions);
    const std::uint64_t serial = loop_->next_serial();
    request_handle handle = [&] {
      const auto results = open_channel(loop_, ids, {.max_tokens = 0}, 0, serial, nullptr);
      loop_->add(std::make_unique<forward_job>(results, serial, loop_->context, std::move(taps), result),
                 false);
      return request_handle(results);
    }();
    require_whole(handle.get());
    return std::move(*result);
  }

  /// Ends the engine and gives its model, for callers that make their own steps.
  std::unique_ptr<model> take_model() && {
    const std::optional<std::string> failed = problem();
    std::unique_ptr<model> source = loop_->close();
    loop_.reset();
    if (!source) throw engine_stopped(failed.value_or("the engine has failed"));
    return source;
  }

 protected:
  /// For calls whose result is no use in part. Only the engine's end can have aborted one.
  static void require_whole(const generation& result) {
    if (result.finish == finish_reason::abort) throw engine_stopped("the engine has been destroyed");
  }

  void require_text() const {
    require(static_cast<bool>(loop_->context.make_transcript),
            "this model was loaded without a tokenizer, so it takes and gives only token ids");
  }

 private:
  /// The state of one `generate_batch`. Only its own thread touches it.
  struct batch_call {
    generate_options options;
    std::vector<batch_error::outcome> outcomes;
    std::map<std::size_t, std::shared_ptr<channel>> live;
    std::exception_ptr interruption;
    std::shared_ptr<task_queue> tasks = std::make_shared<task_queue>();

    batch_call(const generate_options& given, std::size_t count) : options(given), outcomes(count) {
      guard(options.on_text);
      guard(options.on_token);
      guard(options.on_update);
      guard(options.on_finish);
      options.on_finish = [this, users = options.on_finish](std::size_t index, const generation& result,
                                                            const std::exception_ptr& failure) {
        outcomes[index] = {result, failure};
        live.erase(index);
        if (users) users(index, result, failure);
      };
    }

    template <class... Arguments>
    void guard(std::function<void(Arguments...)>& callback) {
      if (!callback) return;
      // One copy serves all the prompts, so that it may keep state.
      callback = [this, users = std::make_shared<std::function<void(Arguments...)>>(std::move(callback))](
                     Arguments... arguments) {
        try {
          if (!interruption) (*users)(arguments...);
        } catch (...) {
          interrupt();
        }
      };
    }

    void interrupt() {
      interruption = std::current_exception();
      for (const auto& [index, request] : live) request->abort();
    }

    std::vector<generation> finish() {
      if (interruption) std::rethrow_exception(interruption);
      std::vector<generation> results;
      results.reserve(outcomes.size());
      for (std::size_t i = 0; i < outcomes.size(); ++i) {
        try {
          if (outcomes[i].failure) std::rethrow_exception(outcomes[i].failure);
        } catch (const engine_stopped&) {
          throw;
        } catch (const std::exception& problem) {
          if (outcomes.size() == 1) throw;
          const std::string message =
              fmt::format("prompt {} of {}: {}", i + 1, outcomes.size(), problem.what());
          throw batch_error(message, std::move(outcomes));
        }
      }
      for (batch_error::outcome& one : outcomes) results.push_back(std::move(one.result));
      return results;
    }
  };

  static bool help(engine_loop& loop) {
    loop.require_outside_step();
    return !loop.runs_by_itself() && loop.step();
  }

  void check(const generate_options& options) const {
    check_options(options, info());
    if (options.on_text || !options.stop.empty()) require_text();
    if (!options.stop.empty()) loop_->context.make_transcript(options);  // It may refuse them.
  }

  void check_batch(std::span<const std::vector<token_id>> prompts, const generate_options& options) const {
    loop_->require_outside_step();
    check(options);
    require(!options.on_text || prompts.size() == 1, "on_text streams one prompt; for {}, use on_update",
            prompts.size());
    require(options.id.empty() || prompts.size() == 1, "an id names one request, and the batch has {}",
            prompts.size());
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      try {
        check_prompt(prompts[i], std::min(options.max_tokens, 1), info());
      } catch (const error& problem) {
        if (prompts.size() == 1) throw;
        fail("prompt {} of {}: {}", i + 1, prompts.size(), problem.what());
      }
    }
  }

  static std::shared_ptr<channel> open_channel(const std::shared_ptr<engine_loop>& loop,
                                               std::span<const token_id> prompt, generate_options options,
                                               std::size_t index, std::uint64_t serial,
                                               std::function<void(std::function<void()>)> post) {
    return std::make_shared<channel>(std::vector(prompt.begin(), prompt.end()), std::move(options), index,
                                     channel::links{[loop, serial] { loop->abort(serial); },
                                                    [loop] { return help(*loop); }, std::move(post)});
  }

  static std::shared_ptr<channel> enqueue(const std::shared_ptr<engine_loop>& loop,
                                          std::span<const token_id> prompt, generate_options options,
                                          std::size_t index, std::function<void(std::function<void()>)> post,
                                          bool limited) {
    if (!options.seed && options.temperature > 0) {
      std::random_device source;
      options.seed = std::uniform_int_distribution<std::uint64_t>()(source);
    }
    const std::uint64_t serial = loop->next_serial();
    auto results = open_channel(loop, prompt, std::move(options), index, serial, std::move(post));
    if (results->options.beam_width > 0) {
      loop->add(std::make_unique<beam_job>(results, serial, loop->context), limited);
    } else {
      loop->add(std::make_unique<sampling_job>(results, serial, loop->context), limited);
    }
    return results;
  }

  std::shared_ptr<engine_loop> loop_;
};

}  // namespace stagecraft
