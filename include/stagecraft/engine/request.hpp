#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/error.hpp"
#include "stagecraft/kernels/common/logit_rules.hpp"

/// What a request says, and what it gets. See docs/engine.md.
namespace stagecraft {

enum class finish_reason : std::uint8_t {
  stop,    ///< An end token, a stop token or a stop string.
  length,  ///< `max_tokens` or the context was reached.
  abort,   ///< It was aborted, its deadline passed, or its engine was destroyed.
};

constexpr std::string_view name_of(finish_reason reason) {
  if (reason == finish_reason::stop) return "stop";
  return reason == finish_reason::length ? "length" : "abort";
}

/// A token's log-probability under the model's own logits, before any setting changes them.
struct scored_token : token_logprob {
  std::vector<token_logprob> top = {};  ///< The likeliest tokens at its place, the best first.

  friend bool operator==(const scored_token&, const scored_token&) = default;
};

/// One sample or beam.
struct completion {
  std::string text;  ///< Without the prompt, special tokens, or the token or string that stopped it.
  std::vector<token_id> token_ids;  ///< With the token that stopped it, if one did.
  finish_reason finish = finish_reason::length;
  std::vector<scored_token> logprobs = {};  ///< If asked for, one for each token.
  double score = 0;                         ///< What ranks a beam.
};

struct usage_counts {
  int prompt_tokens = 0;
  int cached_tokens = 0;      ///< Of the prompt's, those that were not computed again.
  int completion_tokens = 0;  ///< Of all the samples.
};

/// The result of a request. As a `completion` it is its first sample, or its best beam.
struct generation : completion {
  std::vector<token_id> prompt_token_ids;
  std::vector<completion> samples;            ///< All `n`.
  std::vector<scored_token> prompt_logprobs;  ///< If asked for, one for each token from `score_from`.
  usage_counts usage;
  bool timed_out = false;
};

/// What one sample has made since the last update. A reader that is slow gets fewer, longer ones.
struct update {
  std::size_t prompt = 0;  ///< Its index in a batch.
  int sample = 0;
  std::string text = {};  ///< Whole UTF-8, and never the start of a stop string.
  std::vector<token_id> token_ids = {};
  std::vector<scored_token> logprobs = {};
  std::optional<finish_reason> finish = {};
};

/// A format passed a limit of time or memory, at once or while a text followed it.
struct format_too_costly : error {
  using error::error;
};

/// One sample's place in an `output_format`. Only the thread that runs the steps calls it.
class format_cursor {
 public:
  format_cursor() = default;
  format_cursor(const format_cursor&) = delete;
  format_cursor& operator=(const format_cursor&) = delete;
  virtual ~format_cursor() = default;

  /// The tokens that may come next, as `logit_rules::allowed`. Valid until `take`.
  virtual const std::uint32_t* allowed() noexcept = 0;
  /// Works out one mask that the next token may call for. False if none was left.
  virtual bool prepare() noexcept = 0;
  /// Moves past an allowed token. True if nothing can follow it.
  virtual bool take(token_id token) = 0;
};

/// The texts that a request may give; see api/formats.hpp. Any number of requests may share one.
class output_format {
 public:
  output_format() = default;
  output_format(const output_format&) = delete;
  output_format& operator=(const output_format&) = delete;
  virtual ~output_format() = default;

  [[nodiscard]] virtual int vocab_size() const = 0;
  [[nodiscard]] virtual std::unique_ptr<format_cursor> start() const = 0;
};

struct generate_options {
  int max_tokens = 16;
  float temperature = 0;  ///< 0 is greedy.
  int top_k = 0;          ///< Keeps the k likeliest tokens; 0 or -1 keeps all.
  float top_p = 1;        ///< Then the fewest whose probabilities reach this.
  float min_p = 0;        ///< Then those with at least this times the best one's probability.
  std::optional<std::uint64_t> seed =
      {};  ///< A new one for each prompt unless it is set. Sample `i` adds `i`.
  bool ignore_eos = false;

  // A request's callbacks run one at a time and in order. An exception from one fails the request.
  /// Gets the text of a single prompt and sample as it is made.
  std::function<void(std::string_view)> on_text = {};
  /// Gets each token, with the index of its prompt.
  std::function<void(std::size_t, token_id)> on_token = {};
  std::function<void(const update&)> on_update = {};
  /// Comes last, exactly once, with the index of the prompt, what was made, and the error if it failed.
  std::function<void(std::size_t, const generation&, const std::exception_ptr&)> on_finish = {};

  int n = 1;                 ///< How many samples, or how many of the beams.
  int beam_width = 0;        ///< 0 is no beam search.
  float length_penalty = 1;  ///< A beam's score is its log-probability over its length to this power.

  std::vector<std::string> stop = {};
  std::vector<token_id> stop_token_ids = {};
  bool include_stop = false;  ///< Keeps the stop string or stop token in the text.
  int min_tokens = 0;         ///< Nothing stops a sample before it has this many.

  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  std::vector<logit_bias> biases = {};
  std::vector<token_id> allowed_token_ids = {};       ///< Empty allows all.
  std::vector<std::vector<token_id>> bad_words = {};  ///< Runs of tokens that are never completed.
  /// Edits the logits after all of the above, given the sample's tokens so far. It runs between two steps.
  std::function<void(std::span<const token_id>, std::span<float>)> processor = {};

  std::optional<int> logprobs = {};         ///< Scores each new token, and lists this many likeliest.
  std::optional<int> prompt_logprobs = {};  ///< The same for the prompt. With it, `max_tokens` may be 0.

  std::optional<std::chrono::steady_clock::time_point> deadline = {};
  std::string id = {};          ///< For `abort`. No two live requests may have the same.
  std::string cache_salt = {};  ///< Only requests with the same one share cached prefixes.

  std::shared_ptr<const output_format> format = {};
  /// The first token that `prompt_logprobs` scores. Those before it may come from the prefix cache.
  int score_from = 1;

  [[nodiscard]] bool streams() const { return on_text || on_token || on_update; }
  [[nodiscard]] bool has_callbacks() const { return streams() || on_finish; }
};

/// Turns one sample's tokens into text, for an engine that knows no tokenizer.
class transcript {
 public:
  transcript() = default;
  transcript(const transcript&) = delete;
  transcript& operator=(const transcript&) = delete;
  virtual ~transcript() = default;

  /// Appends the text that is now certain. True if it ended with a stop string, which counts only if
  /// `may_stop`.
  virtual bool push(token_id token, bool may_stop, std::string& text) = 0;
  /// Appends what was held back.
  virtual void finish(std::string& text) = 0;
};

using transcript_maker = std::function<std::unique_ptr<transcript>(const generate_options&)>;

}  // namespace stagecraft
