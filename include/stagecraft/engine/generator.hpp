#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/engine/model.hpp"
#include "stagecraft/engine/packed_batch.hpp"

namespace stagecraft {

enum class finish_reason : std::uint8_t {
  stop,    ///< The model gave an end token.
  length,  ///< `max_tokens` or the context was reached.
};

constexpr std::string_view name_of(finish_reason reason) {
  return reason == finish_reason::stop ? "stop" : "length";
}

struct request {
  std::span<const token_id> prompt;
  int max_tokens = 0;
  sampling_settings sampling = {};
  std::span<const token_id> end_tokens = {};
};

struct completion {
  std::vector<token_id> token_ids;  ///< With the end token, if there was one.
  finish_reason finish = finish_reason::length;
};

/// Throws unless the model can run the request.
inline void check_request(const request& wanted, const model_info& info) {
  require(!wanted.prompt.empty(), "the prompt is empty");
  require(std::ssize(wanted.prompt) < info.max_context,
          "the prompt has {} tokens, which leaves no room in a context of {}", wanted.prompt.size(),
          info.max_context);
  require(wanted.max_tokens >= 1, "max_tokens is {}; it must be at least 1", wanted.max_tokens);
  check_sampling(wanted.sampling);
  require_known(wanted.prompt, info);
}

inline token_id finite_or_throw(const output_result& result, const model_info& info) {
  require(result.token != no_token, "the model's logits are not finite in {}{}", name_of(info.type),
          info.type == element_type::f16 ? "; bfloat16 has more range" : "");
  return result.token;
}

/// Runs requests to their ends, as many at once as the limits allow. Each is admitted, in order, with all the
/// pages it can need. Steps are queued ahead on the guess that no sequence ends early, and a token made past
/// an end is dropped.
class generator {
 public:
  /// Called with a request's index, its new token, and whether that is an end token.
  using token_callback = std::function<void(std::size_t, token_id, bool)>;

  static std::vector<completion> run(model& runner, std::span<const request> requests,
                                     const token_callback& on_token = {}) {
    for (const request& wanted : requests) check_request(wanted, runner.info());
    generator loop(runner, requests);
    while (true) {
      while (std::ssize(loop.queued_) < runner.info().queue_depth && loop.submit()) {
      }
      if (loop.queued_.empty()) return std::move(loop.completions_);
      loop.collect(on_token);
    }
  }

  generator(const generator&) = delete;
  generator& operator=(const generator&) = delete;
  /// After an exception, leaves the model with nothing queued.
  ~generator() {
    for (std::size_t i = 0; i < queued_.size(); ++i) {
      try {
        model_.wait();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error is on its way
      }
    }
  }

 private:
  struct sequence {
    std::size_t index = 0;
    int length = 0;  ///< The tokens that will have passed through the model at its end.
    std::vector<int> pages;
    int submitted = 0;
    token_id next = no_token;
  };

  generator(model& runner, std::span<const request> requests)
      : model_(runner),
        requests_(requests),
        completions_(requests.size()),
        free_pages_(runner.info().limits.pages) {
    std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
  }

  /// Pages can be reused at once, since steps run in order.
  void retire_and_admit() {
    std::erase_if(running_, [&](const sequence& current) {
      const bool over =
          current.submitted == current.length || completions_[current.index].finish == finish_reason::stop;
      if (over) free_pages_.insert(free_pages_.end(), current.pages.rbegin(), current.pages.rend());
      return over;
    });
    const model_info& info = model_.info();
    for (; admitted_ < requests_.size() && std::ssize(running_) < info.limits.sequences; ++admitted_) {
      const request& wanted = requests_[admitted_];
      const int length = static_cast<int>(std::min<std::int64_t>(
                             std::ssize(wanted.prompt) + wanted.max_tokens, info.max_context)) -
                         1;
      const int pages = ceil_div(length, info.limits.page_tokens);
      if (pages > std::ssize(free_pages_)) break;
      running_.push_back({admitted_, length, {free_pages_.rbegin(), free_pages_.rbegin() + pages}});
      free_pages_.resize(free_pages_.size() - pages);
    }
  }

  /// False if there is nothing to run. Prompts finish in order, so decoding sequences come first, and each
  /// is in every step.
  bool submit() {
    retire_and_admit();
    if (running_.empty()) return false;
    chunks_.clear();
    int budget = model_.info().limits.tokens;
    for (const sequence& current : running_) {
      if (budget == 0) break;
      const request& wanted = requests_[current.index];
      const int left = static_cast<int>(wanted.prompt.size()) - current.submitted;
      const auto ids = left > 0 ? wanted.prompt.subspan(current.submitted, std::min(left, budget))
                                : std::span(&current.next, 1);
      chunks_.push_back({ids,
                         current.submitted,
                         current.pages,
                         left <= budget ? 1 : 0,
                         wanted.sampling,
                         {},
                         current.length});
      budget -= static_cast<int>(ids.size());
    }
    model_.submit(chunks_);

    std::vector<std::size_t>& owners = queued_.emplace_back();
    for (std::size_t i = 0; i < chunks_.size(); ++i) {
      running_[i].submitted += static_cast<int>(chunks_[i].ids.size());
      if (chunks_[i].outputs == 0) continue;
      running_[i].next = sampled_at(static_cast<int>(owners.size()));
      owners.push_back(running_[i].index);
    }
    return true;
  }

  void collect(const token_callback& on_token) {
    const std::vector<std::size_t> owners = std::move(queued_.front());
    queued_.pop_front();
    const std::vector<output_result> results = model_.wait();
    for (std::size_t row = 0; row < owners.size(); ++row) {
      completion& done = completions_[owners[row]];
      if (done.finish == finish_reason::stop) continue;
      const token_id token = finite_or_throw(results[row], model_.info());
      done.token_ids.push_back(token);
      const bool ends = std::ranges::count(requests_[owners[row]].end_tokens, token) > 0;
      if (ends) done.finish = finish_reason::stop;
      if (on_token) on_token(owners[row], token, ends);
    }
  }

  model& model_;
  std::span<const request> requests_;
  std::vector<completion> completions_;
  std::vector<int> free_pages_;
  std::size_t admitted_ = 0;
  std::vector<sequence> running_;
  std::vector<chunk> chunks_;
  std::deque<std::vector<std::size_t>> queued_;  ///< For each step, the request of each output.
};

}  // namespace stagecraft
