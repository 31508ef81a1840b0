#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/engine/generator.hpp"
#include "stagecraft/engine/scoring.hpp"
#include "stagecraft/text/text_stream.hpp"
#include "stagecraft/text/tokenizer.hpp"

namespace stagecraft {

struct generate_options {
  int max_tokens = 16;
  float temperature = 0;  ///< 0 is greedy.
  int top_k = 0;          ///< Keeps the k likeliest tokens; 0 or -1 keeps all.
  float top_p = 1;        ///< Then the fewest whose probabilities reach this.
  float min_p = 0;        ///< Then those with at least this times the best one's probability.
  std::optional<std::uint64_t> seed = {};  ///< A new one for each prompt unless it is set.
  bool ignore_eos = false;
  /// Gets the text of a single prompt as it is made, always as whole UTF-8.
  std::function<void(std::string_view)> on_text = {};
  /// Gets each token as it is made, with the index of its prompt.
  std::function<void(std::size_t, token_id)> on_token = {};
};

struct generation {
  std::string text;                 ///< Without the prompt, special tokens or the end token.
  std::vector<token_id> token_ids;  ///< With the end token, if there was one.
  std::vector<token_id> prompt_token_ids;
  finish_reason finish = finish_reason::length;
};

struct text_score {
  std::vector<token_id> token_ids;
  std::vector<float> logprobs;  ///< One for each token after the first.
  double perplexity = 0;
};

/// A loaded model with its tokenizer. Calls from several threads take turns. An exception from a callback
/// ends the call and leaves the model usable.
class language_model {
 public:
  language_model(std::unique_ptr<model> runner, std::optional<tokenizer> vocabulary,
                 std::vector<token_id> end_tokens)
      : model_(std::move(runner)), tokenizer_(std::move(vocabulary)), end_tokens_(std::move(end_tokens)) {}

  [[nodiscard]] const model_info& info() const { return model_->info(); }

  [[nodiscard]] std::vector<token_id> encode(std::string_view text) const {
    return vocabulary().encode(text);
  }

  generation generate(std::string_view prompt, const generate_options& options = {}) {
    return generate(encode(prompt), options);
  }

  generation generate(std::span<const token_id> prompt, const generate_options& options = {}) {
    const std::vector<token_id> ids(prompt.begin(), prompt.end());
    return std::move(generate_batch({&ids, 1}, options).front());
  }

  /// Results are in the order of the prompts, and each is what its prompt gives alone.
  std::vector<generation> generate_batch(std::span<const std::vector<token_id>> prompts,
                                         const generate_options& options = {}) {
    require(!options.on_text || prompts.size() == 1, "on_text streams one prompt; for {}, use on_token",
            prompts.size());
    const std::vector<request> requests = make_requests(prompts, options);
    std::optional<text_stream> stream;
    if (options.on_text) stream.emplace(vocabulary());
    const auto send = [&](const std::string& text) {
      if (!text.empty()) options.on_text(text);
    };
    const turn exclusive(*turns_);
    std::vector<completion> completions =
        generator::run(*model_, requests, [&](std::size_t index, token_id token, bool ends) {
          if (options.on_token) options.on_token(index, token);
          if (stream && !ends) send(stream->push(token));
        });
    if (stream) send(stream->finish());

    std::vector<generation> results;
    results.reserve(prompts.size());
    for (std::size_t i = 0; i < prompts.size(); ++i) {
      auto& [ids, finish] = completions[i];
      std::string text =
          tokenizer_
              ? tokenizer_->decode(std::span(ids).first(ids.size() - (finish == finish_reason::stop ? 1 : 0)))
              : "";
      results.push_back({std::move(text), std::move(ids), prompts[i], finish});
    }
    return results;
  }

  text_score score(std::string_view text) { return score(encode(text)); }

  text_score score(std::span<const token_id> ids) {
    const turn exclusive(*turns_);
    text_score result{{ids.begin(), ids.end()}, log_probabilities(*model_, ids)};
    result.perplexity = std::exp(-std::accumulate(result.logprobs.begin(), result.logprobs.end(), 0.0) /
                                 static_cast<double>(result.logprobs.size()));
    return result;
  }

  /// The logits after each token, as [ids][vocab_size].
  std::vector<float> logits(std::span<const token_id> ids) {
    const turn exclusive(*turns_);
    return all_logits(*model_, ids);
  }

  /// For callers that make their own steps. They must leave none queued, and not overlap another call.
  model& engine() { return *model_; }

 private:
  struct turn_state {
    std::recursive_mutex mutex;
    bool busy = false;
  };

  class turn {
   public:
    explicit turn(turn_state& state) : lock_(state.mutex), state_(state) {
      require(!std::exchange(state_.busy, true), "a callback cannot use the model that is calling it");
    }
    turn(const turn&) = delete;
    turn& operator=(const turn&) = delete;
    ~turn() { state_.busy = false; }

   private:
    std::scoped_lock<std::recursive_mutex> lock_;
    turn_state& state_;
  };

  [[nodiscard]] const tokenizer& vocabulary() const {
    if (!tokenizer_) fail("this model was loaded without a tokenizer, so it takes and gives only token ids");
    return *tokenizer_;
  }

  [[nodiscard]] std::vector<request> make_requests(std::span<const std::vector<token_id>> prompts,
                                                   const generate_options& options) const {
    std::mt19937_64 seeds(options.seed || options.temperature == 0 ? 0 : std::random_device{}());
    std::vector<request> requests;
    requests.reserve(prompts.size());
    for (const std::vector<token_id>& prompt : prompts) {
      requests.push_back(
          {prompt,
           options.max_tokens,
           {options.temperature, options.seed.value_or(seeds()), options.top_k, options.top_p, options.min_p},
           options.ignore_eos ? std::span<const token_id>() : end_tokens_});
      try {
        check_request(requests.back(), info());
      } catch (const error& problem) {
        if (prompts.size() == 1) throw;
        fail("prompt {} of {}: {}", requests.size(), prompts.size(), problem.what());
      }
    }
    return requests;
  }

  std::unique_ptr<model> model_;
  std::optional<tokenizer> tokenizer_;
  std::vector<token_id> end_tokens_;
  std::unique_ptr<turn_state> turns_ = std::make_unique<turn_state>();
};

}  // namespace stagecraft
