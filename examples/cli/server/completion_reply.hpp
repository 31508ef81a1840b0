#pragma once

#include <chrono>
#include <cstddef>
#include <ctime>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "choice_writer.hpp"
#include "metrics.hpp"
#include "stagecraft/api/language_model.hpp"

namespace cli {

/// Runs an `api_call`, and aborts it when destroyed. What a slow client has not taken waits as tokens and
/// text, and goes out as one longer event.
class completion_reply final : public http_reply {
 public:
  completion_reply(stagecraft::language_model& llm, api_call call, const std::string& model_name,
                   const std::shared_ptr<metrics>& counts, std::function<void()> wake)
      : state_(std::make_shared<state>(std::move(call), llm.vocabulary(), model_name)) {
    state_->wake = std::move(wake);
    try {
      for (std::size_t prompt = 0; prompt < state_->call.prompts.size(); ++prompt)
        submit(llm, prompt, counts);
    } catch (...) {
      cancel();
      throw;
    }
  }
  ~completion_reply() override { cancel(); }

  std::optional<http_output> poll() override {
    std::unique_lock lock(state_->mutex);
    state_->is_woken = false;
    if (state_->failure) {
      // The prompts are valid, so a request's failure is put down to the server.
      const http_output problem = api_error::from(state_->failure, 500).output();
      return has_begun_ ? http_output{event(problem.bytes)} : problem;
    }
    const std::map<std::size_t, stagecraft::update> unsent = state_->take_some();
    const bool is_over = state_->finished == state_->call.prompts.size() && state_->unsent.empty();
    lock.unlock();
    if (!state_->call.streams) return is_over ? std::optional(whole()) : std::nullopt;

    std::string events;
    for (const auto& [index, news] : unsent) {
      const json choice = state_->writers[index].write(news);
      if (!choice.is_null()) events += event(response(text_of(choice), false));
    }
    if (is_over) events += (state_->call.streams_usage ? event(response("", true)) : "") + event("[DONE]");
    if (events.empty()) return std::nullopt;
    has_begun_ = true;
    // Without the header, nginx holds events back until its buffer is full.
    return http_output{std::move(events), 200, "text/event-stream", is_over, "X-Accel-Buffering: no\r\n"};
  }

 private:
  /// What the engine's callbacks share with the reply, which they may outlive.
  struct state {
    state(api_call given, const stagecraft::tokenizer& vocabulary, const std::string& model_name)
        : call(std::move(given)), choices(call.prompts.size()) {
      std::random_device random;
      const std::string id = fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
      const char* kind = !call.is_chat  ? "text_completion"
                         : call.streams ? "chat.completion.chunk"
                                        : "chat.completion";
      head = text_of({{"id", (call.is_chat ? "chatcmpl-" : "cmpl-") + id},
                      {"object", kind},
                      {"created", std::time(nullptr)},
                      {"model", model_name}});
      head.pop_back();
      for (std::size_t i = 0; i < call.prompts.size() * call.options.n; ++i)
        writers.emplace_back(call, vocabulary, i);
    }

    void add(std::size_t prompt, const stagecraft::update& news) {
      const std::scoped_lock lock(mutex);
      stagecraft::update& held = unsent[(prompt * call.options.n) + news.sample];
      held.prompt = prompt;
      held.text += news.text;
      held.logprobs.insert(held.logprobs.end(), news.logprobs.begin(), news.logprobs.end());
      // Only a failure, which `finish` reports, aborts a request that still has a client.
      if (news.finish != stagecraft::finish_reason::abort) held.finish = news.finish;
      notify();
    }

    /// A long result is written here, and not on the thread that serves every connection.
    void finish(std::size_t prompt, const stagecraft::generation& result, std::exception_ptr problem) {
      if (!problem && result.finish == stagecraft::finish_reason::abort)
        problem = std::make_exception_ptr(stagecraft::engine_stopped("the request was aborted"));
      for (int i = 0; i < call.options.n && !call.streams && !problem; ++i) {
        const stagecraft::completion& sample = result.samples[i];
        const stagecraft::update all{prompt, i, sample.text, {}, sample.logprobs, sample.finish};
        choices[prompt] += (i > 0 ? "," : "") +
                           text_of(writers[(prompt * call.options.n) + i].write(all, result.prompt_logprobs));
      }
      const std::scoped_lock lock(mutex);
      usage.prompt_tokens += result.usage.prompt_tokens;
      usage.cached_tokens += result.usage.cached_tokens;
      usage.completion_tokens += result.usage.completion_tokens;
      if (!failure) failure = problem;
      ++finished;
      notify();
    }

    /// Log-probabilities are slow to write, and one thread writes for every connection. Choices take turns.
    std::map<std::size_t, stagecraft::update> take_some() {
      std::map<std::size_t, stagecraft::update> taken;
      for (std::ptrdiff_t room = 64; room > 0 && !unsent.empty();) {
        auto next = unsent.lower_bound(turn);
        if (next == unsent.end()) next = unsent.begin();
        turn = next->first + 1;
        stagecraft::update& held = next->second;
        const std::ptrdiff_t scores = std::ssize(held.logprobs);
        if (scores <= room) {
          taken.insert(unsent.extract(next));
        } else {
          const auto end = held.logprobs.begin() + room;
          taken[next->first] = {
              held.prompt, 0, std::exchange(held.text, {}), {}, {held.logprobs.begin(), end}};
          held.logprobs.erase(held.logprobs.begin(), end);
        }
        room -= scores;
      }
      return taken;
    }

    void notify() {
      if (wake && !std::exchange(is_woken, true)) wake();
    }

    const api_call call;
    std::string head;  ///< How every response starts.
    std::vector<choice_writer> writers;
    std::vector<std::string> choices;  ///< Of each prompt, unless they are streamed.

    std::mutex mutex;  ///< Guards the rest.
    std::function<void()> wake;
    bool is_woken = false;
    std::map<std::size_t, stagecraft::update> unsent;
    std::size_t turn = 0;
    std::size_t finished = 0;
    stagecraft::usage_counts usage;
    std::exception_ptr failure;
  };

  void submit(stagecraft::language_model& llm, std::size_t prompt, const std::shared_ptr<metrics>& counts) {
    using clock = std::chrono::steady_clock;
    stagecraft::generate_options options = state_->call.options;
    if (state_->call.streams)
      options.on_update = [shared = state_, prompt](const stagecraft::update& news) {
        shared->add(prompt, news);
      };
    options.on_finish = [shared = state_, prompt, counts, start = clock::now()](
                            std::size_t, const stagecraft::generation& result,
                            const std::exception_ptr& failure) {
      counts->count_request(result, clock::now() - start);
      try {
        shared->finish(prompt, result, failure);
      } catch (const std::exception&) {
        shared->finish(prompt, result, std::current_exception());
      }
    };
    requests_.push_back(llm.submit(state_->call.prompts[prompt], options));
  }

  void cancel() {
    for (const stagecraft::request_handle& request : requests_) request.abort();
    const std::scoped_lock lock(state_->mutex);
    state_->wake = nullptr;
  }

  static std::string event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

  /// Usage is read only after the last callback.
  [[nodiscard]] std::string response(std::string_view choices, bool with_usage) const {
    json usage;
    if (with_usage) {
      const auto [prompt, cached, completion] = state_->usage;
      usage = {{"prompt_tokens", prompt},
               {"completion_tokens", completion},
               {"total_tokens", prompt + completion},
               {"prompt_tokens_details", {{"cached_tokens", cached}}}};
    }
    return fmt::format(R"({},"choices":[{}],"usage":{}}})", state_->head, choices, text_of(usage));
  }

  [[nodiscard]] http_output whole() const {
    return {response(fmt::to_string(fmt::join(state_->choices, ",")), true)};
  }

  std::shared_ptr<state> state_;
  std::vector<stagecraft::request_handle> requests_;
  bool has_begun_ = false;
};

}  // namespace cli
