#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/channel.hpp"
#include "stagecraft/engine/drafter.hpp"
#include "stagecraft/engine/model.hpp"
#include "stagecraft/engine/scheduler.hpp"

namespace stagecraft {

class job;

/// One of a job's sequences. A queued step keeps it alive.
struct strand : token_sequence, std::enable_shared_from_this<strand> {
  job* owner = nullptr;  ///< Null once it has ended.
  int index = 0;         ///< Among the job's samples or beams.
};

/// One output of a finished step.
struct step_output {
  model& source;
  int row = 0;
  output_result result;

  /// Lists `count` likeliest tokens beside `token`, or as many as the model gives any probability.
  [[nodiscard]] scored_token scored(token_id token, int count) const {
    const std::span top(source.top(row), std::max(count, 0));
    return {{token, result.logprob}, {top.begin(), std::ranges::find(top, no_token, &token_logprob::token)}};
  }
};

/// What the engine knows that every job needs.
struct job_context {
  model_info info;
  std::vector<token_id> end_tokens;
  transcript_maker make_transcript;  ///< Empty without a tokenizer.
  bool prefix_caching = true;
};

/// A request as the thread that runs the steps sees it. An exception from a job fails that job alone.
class job {
 public:
  /// How a strand's steps must run.
  enum class pace : std::uint8_t {
    queued,
    awaited,  ///< No step may be queued behind its own.
    traced,   ///< Its outputs come from `trace`, outside the step.
  };

  job(std::shared_ptr<channel> results, std::uint64_t number, const job_context& context)
      : serial(number), context_(context), channel_(std::move(results)) {}
  job(const job&) = delete;
  job& operator=(const job&) = delete;
  virtual ~job() = default;

  const std::uint64_t serial;

  [[nodiscard]] const generate_options& options() const { return channel_->options; }
  [[nodiscard]] virtual pace needs() const { return pace::queued; }
  [[nodiscard]] bool is_over() const { return live_.empty(); }

  virtual void start(scheduler& queue) = 0;

  /// The model's view of a part. Its lists are valid until the next call for that strand.
  chunk describe(const scheduled& part) {
    const auto& of = static_cast<const strand&>(*part.owner);
    if (of.index == 0 && cached_tokens_ < 0) cached_tokens_ = of.cached_tokens();
    const int first = part.start + static_cast<int>(part.ids.size()) - part.outputs;
    const int targets = std::clamp(prompt_length() - 1 - first, 0, part.outputs);
    chunk result{.ids = part.ids,
                 .start = part.start,
                 .pages = part.pages,
                 .outputs = part.outputs,
                 .planned_length = of.planned_length,
                 .guesses = part.guesses};
    if (targets > 0) result.targets = std::span(channel_->prompt()).subspan(first + 1, targets);
    result.target_logprobs = options().prompt_logprobs.value_or(0);
    if (part.outputs > targets) describe_draw(of, first + part.outputs - prompt_length(), result);
    return result;
  }

  /// How the strand draws, and the `most` guesses that can be checked after its token at `position`.
  [[nodiscard]] virtual draft describe_draft(const strand& /*of*/, int /*position*/) const { return {}; }

  /// Takes the prediction that follows a strand's token at `position`.
  void take(strand& from, int position, const step_output& output, scheduler& queue) {
    if (position + 1 >= prompt_length()) return take_draw(from, output, queue);
    require_finite(output.result.token);
    channel_->add_prompt_logprob(
        output.scored(channel_->prompt()[position + 1], options().prompt_logprobs.value_or(0)));
  }

  /// The late mask of the strand's next draw, once every token before that has been taken.
  virtual const std::uint32_t* mask_of(const strand& /*of*/) { return nullptr; }

  /// Does a little of what the strand's next draw may need, while its step runs. False if nothing was left.
  virtual bool prepare(const strand& /*of*/) { return false; }

  virtual void trace(model& /*source*/, const chunk& /*part*/, scheduler& /*queue*/) {}

  /// Ends whatever has not ended.
  void cancel(scheduler& queue, std::exception_ptr failure = {}, bool timed_out = false) {
    failure_ = std::move(failure);
    timed_out_ = timed_out;
    while (!live_.empty()) end(*live_.back(), queue);
  }

  /// Tells the reader, once the engine has forgotten the job.
  void close() {
    if (failure_) channel_->fail_with(failure_);
    try {
      flush();
    } catch (...) {
      channel_->fail_with(std::current_exception());
    }
    channel_->close(std::max(cached_tokens_, 0), timed_out_);
  }

 protected:
  /// Sets how the strand draws the token that follows `made` others.
  virtual void describe_draw(const strand& /*of*/, int /*made*/, chunk& /*part*/) {}
  virtual void take_draw(strand& /*from*/, const step_output& /*output*/, scheduler& /*queue*/) {}
  /// Writes what the job has held back.
  virtual void flush() {}

  [[nodiscard]] const job_context& context() const { return context_; }
  [[nodiscard]] channel& results() const { return *channel_; }
  [[nodiscard]] int prompt_length() const { return static_cast<int>(channel_->prompt().size()); }
  [[nodiscard]] int most_tokens() const {
    return std::min(options().max_tokens, context_.info.max_context - prompt_length());
  }
  [[nodiscard]] const std::vector<std::shared_ptr<strand>>& live() const { return live_; }

  void require_finite(token_id drawn) const {
    require(drawn != no_token, "the model's logits are not finite in {}{}", name_of(context_.info.type),
            context_.info.type == element_type::f16 ? "; bfloat16 has more range" : "");
  }

  [[nodiscard]] bool is_stop_token(token_id token) const {
    return std::ranges::count(options().stop_token_ids, token) > 0;
  }
  [[nodiscard]] bool is_end_token(token_id token) const {
    return !options().ignore_eos && std::ranges::count(context_.end_tokens, token) > 0;
  }
  /// Whether a token is part of the text.
  [[nodiscard]] bool is_spelled(token_id token) const {
    return is_stop_token(token) ? options().include_stop : !is_end_token(token);
  }

  /// A strand of the prompt, which the caller must add to the scheduler. The first scores the prompt, if
  /// asked.
  strand& begin(int index) {
    strand& added = *live_.emplace_back(std::make_shared<strand>());
    added.owner = this;
    added.index = index;
    added.tokens = channel_->prompt();
    added.planned_length = prompt_length() + std::max(most_tokens() - 1, 0);
    const bool scores = index == 0 && options().prompt_logprobs;
    added.next_output = (scores ? std::min(options().score_from, prompt_length()) : prompt_length()) - 1;
    added.rank = serial;
    added.cache_space = fmt::format(
        "{} {} {}", context_.prefix_caching ? 0 : serial,
        added.planned_length < context_.info.special_length ? 0 : added.planned_length, options().cache_salt);
    return added;
  }

  strand& fork(const strand& parent, scheduler& queue) {
    strand& added = *live_.emplace_back(std::make_shared<strand>(parent));
    queue.add_copy(added);
    return added;
  }

  void end(strand& ended, scheduler& queue) {
    queue.remove(ended);
    ended.owner = nullptr;
    std::erase_if(live_,
                  [address = &ended](const std::shared_ptr<strand>& one) { return one.get() == address; });
  }

 private:
  const job_context& context_;
  std::shared_ptr<channel> channel_;
  std::vector<std::shared_ptr<strand>> live_;
  int cached_tokens_ = -1;
  std::exception_ptr failure_;
  bool timed_out_ = false;
};

}  // namespace stagecraft
