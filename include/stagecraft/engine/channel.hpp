#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/engine/request.hpp"

namespace stagecraft {

/// Carries one request's results from the thread that runs the steps to its reader or its callbacks. The
/// writer never waits for them: it adds to the result, and a reader takes all that it has not yet seen.
class channel : public std::enable_shared_from_this<channel> {
 public:
  /// Its ways to the engine.
  struct links {
    std::function<void()> abort;
    /// Runs a step, if that is the waiter's job. False if it should sleep instead.
    std::function<bool()> help;
    /// Has a task run on a thread that may run callbacks. Without it there are none.
    std::function<void(std::function<void()>)> post;
  };

  channel(std::vector<token_id> prompt, generate_options settings, std::size_t index, links engine)
      : options(std::move(settings)), index_(index), engine_(std::move(engine)), cursors_(options.n) {
    result_.usage.prompt_tokens = static_cast<int>(prompt.size());
    result_.prompt_token_ids = std::move(prompt);
    result_.samples.resize(options.n);
  }

  const generate_options options;

  [[nodiscard]] const std::vector<token_id>& prompt() const { return result_.prompt_token_ids; }

  // The writer's side.

  void add_prompt_logprob(scored_token scored) { result_.prompt_logprobs.push_back(std::move(scored)); }

  /// `token` may be `no_token`, to add only text or the finish.
  void add(int sample, scored_token token, std::string_view text, std::optional<finish_reason> finish,
           double score = 0) {
    std::unique_lock lock(mutex_);
    completion& made = result_.samples[sample];
    made.text += text;
    made.score = score;
    if (token.token != no_token) {
      made.token_ids.push_back(token.token);
      if (options.logprobs) made.logprobs.push_back(std::move(token));
      ++result_.usage.completion_tokens;
    }
    cursor& seen = cursors_[sample];
    if (finish) seen.finish = made.finish = *finish;
    if (!std::exchange(seen.behind, true)) unread_.push_back(sample);
    if (options.streams()) return schedule_callbacks(lock);
    if (is_read_) changed_.notify_all();
  }

  /// Comes before anything that a failed request still adds.
  void fail_with(std::exception_ptr failure) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::move(failure);
  }

  /// The last call. Samples that have not finished are aborted.
  void close(int cached_tokens, bool timed_out) {
    for (int sample = 0; sample < options.n; ++sample) {
      if (!cursors_[sample].finish) add(sample, {}, "", finish_reason::abort);
    }
    std::unique_lock lock(mutex_);
    static_cast<completion&>(result_) = result_.samples.front();
    result_.usage.cached_tokens = cached_tokens;
    result_.timed_out = timed_out;
    closed_ = true;
    engine_.post ? schedule_callbacks(lock) : settle(lock);
  }

  // The reader's side.

  void abort() const { engine_.abort(); }
  [[nodiscard]] const std::shared_future<generation>& future() const { return future_; }

  [[nodiscard]] bool is_settled() const {
    const std::scoped_lock lock(mutex_);
    return settled_;
  }

  void wait() {
    wait_until([&] { return settled_; });
  }

  /// Empty at the end, where it throws if the request failed.
  std::optional<update> next() {
    require(!options.streams(), "this request streams to its callbacks, so it cannot be read as well");
    const std::unique_lock lock = wait_until([&] {
      is_read_ = true;
      return !unread_.empty() || settled_;
    });
    std::optional<update> news = take_update();
    if (failure_ && (!news || news->finish == finish_reason::abort)) std::rethrow_exception(failure_);
    return news;
  }

 private:
  /// How much of a sample the reader has seen.
  struct cursor {
    std::size_t bytes = 0;
    std::size_t tokens = 0;
    bool behind = false;
    std::optional<finish_reason> finish;
  };

  std::unique_lock<std::mutex> wait_until(const std::function<bool()>& ready) {
    std::unique_lock lock(mutex_);
    while (!ready()) {
      lock.unlock();
      const bool helped = engine_.help();
      lock.lock();
      if (!helped) changed_.wait(lock, ready);
    }
    return lock;
  }

  std::optional<update> take_update() {
    if (unread_.empty()) return std::nullopt;
    const int sample = unread_.front();
    unread_.pop_front();
    const completion& made = result_.samples[sample];
    cursor& seen = cursors_[sample];
    const auto rest = [&]<class T>(const std::vector<T>& all) {
      return std::vector<T>(all.begin() + static_cast<std::ptrdiff_t>(std::min(seen.tokens, all.size())),
                            all.end());
    };
    update news{index_,     sample, made.text.substr(seen.bytes), rest(made.token_ids), rest(made.logprobs),
                seen.finish};
    seen.bytes = made.text.size();
    seen.tokens = made.token_ids.size();
    seen.behind = false;
    return news;
  }

  void schedule_callbacks(std::unique_lock<std::mutex>& lock) {
    if (std::exchange(posted_, true)) return;
    lock.unlock();
    engine_.post([self = shared_from_this()] { self->run_callbacks(); });
  }

  /// Gives one update, so that requests take turns.
  void run_callbacks() {
    std::unique_lock lock(mutex_);
    if (const std::optional<update> news = options.streams() ? take_update() : std::nullopt;
        news && !muted_) {
      guarded(lock, [&] {
        for (const token_id token : news->token_ids) {
          if (options.on_token) options.on_token(index_, token);
        }
        if (options.on_text && !news->text.empty()) options.on_text(news->text);
        if (options.on_update) options.on_update(*news);
      });
    }
    if (const bool more = options.streams() && !unread_.empty(); more || !closed_) {
      posted_ = false;
      if (more) schedule_callbacks(lock);
      return;
    }
    if (options.on_finish)
      guarded(lock, [&, failure = failure_] { options.on_finish(index_, result_, failure); });
    settle(lock);
  }

  void guarded(std::unique_lock<std::mutex>& lock, const std::function<void()>& callbacks) {
    lock.unlock();
    try {
      callbacks();
      lock.lock();
    } catch (...) {
      abort();
      lock.lock();
      muted_ = true;
      if (!failure_) failure_ = std::current_exception();
    }
  }

  void settle(std::unique_lock<std::mutex>& lock) {
    failure_ ? promise_.set_exception(failure_) : promise_.set_value(result_);
    settled_ = true;
    lock.unlock();
    changed_.notify_all();
  }

  std::size_t index_;
  links engine_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  generation result_;
  std::vector<cursor> cursors_;
  std::deque<int> unread_;
  std::exception_ptr failure_;
  bool is_read_ = false;  ///< Until then, waiters are woken only at the end.
  bool posted_ = false;
  bool muted_ = false;
  bool closed_ = false;
  bool settled_ = false;  ///< The last callback has returned, and the future is ready.
  std::promise<generation> promise_;
  std::shared_future<generation> future_ = promise_.get_future().share();
};

/// A request that is under way. It may outlive its engine. Dropping it aborts the request, unless that has
/// callbacks or its future has been taken.
class request_handle {
 public:
  explicit request_handle(std::shared_ptr<channel> source)
      : channel_(std::move(source)), aborts_(!channel_->options.has_callbacks()) {}
  request_handle(request_handle&&) noexcept = default;
  request_handle& operator=(request_handle other) noexcept {
    std::swap(channel_, other.channel_);
    std::swap(aborts_, other.aborts_);
    return *this;
  }
  ~request_handle() {
    if (channel_ && aborts_ && !done()) abort();
  }

  /// Waits for what a sample has made since the last call. Empty at the end; throws if the request failed.
  std::optional<update> next() { return channel_->next(); }

  /// Waits for the end and for the last callback. Throws if the request failed.
  generation get() {
    channel_->wait();
    return channel_->future().get();
  }

  /// Waiting on it runs no steps.
  std::shared_future<generation> future() {
    aborts_ = false;
    return channel_->future();
  }

  [[nodiscard]] bool done() const { return channel_->is_settled(); }

  /// From any thread. The request keeps what it has made.
  void abort() const { channel_->abort(); }

 private:
  std::shared_ptr<channel> channel_;
  bool aborts_;
};

}  // namespace stagecraft
