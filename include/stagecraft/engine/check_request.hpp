#pragma once

#include <cmath>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/engine/packed_batch.hpp"
#include "stagecraft/engine/request.hpp"

namespace stagecraft {

/// The most that one request may have.
struct request_limits {
  static constexpr int samples = 256;
  static constexpr int beams = most_top_logprobs / 2;
  static constexpr int biases = 1024;
  static constexpr int stop_tokens = 256;
  static constexpr int bad_words = 512;
  static constexpr int stop_strings = 64;
  static constexpr int text_bytes = 256;  ///< Of a stop string, an id or a salt.
  static constexpr int end_tokens = most_biases - biases - stop_tokens - bad_words;  ///< Of the model.
};

inline sampling_settings sampling_of(const generate_options& options) {
  return {options.temperature, options.seed.value_or(0), options.top_k, options.top_p, options.min_p};
}

inline logit_rules penalties_of(const generate_options& options) {
  return {.repetition_penalty = options.repetition_penalty,
          .frequency_penalty = options.frequency_penalty,
          .presence_penalty = options.presence_penalty};
}

namespace detail {

inline void check_beams(const generate_options& options) {
  require_between("beam_width", options.beam_width, 1, request_limits::beams);
  require(options.n <= options.beam_width, "n is {}; it must not pass beam_width, {}", options.n,
          options.beam_width);
  require(std::isfinite(options.length_penalty), "length_penalty is {}; it must be finite",
          options.length_penalty);
  const auto refuse = [](bool is_set, std::string_view name) {
    require(!is_set, "beam search takes no {}", name);
  };
  refuse(options.temperature != 0, "temperature");
  refuse(options.max_tokens == 0, "max_tokens of 0");
  refuse(options.min_tokens > 0, "min_tokens");
  refuse(!options.stop.empty(), "stop strings");
  refuse(penalties_of(options).penalizes(), "penalties");
  refuse(!options.biases.empty(), "biases");
  refuse(!options.allowed_token_ids.empty(), "allowed_token_ids");
  refuse(!options.bad_words.empty(), "bad_words");
  refuse(static_cast<bool>(options.processor), "processor");
  refuse(options.format != nullptr, "format");
}

/// These would end a text that is not complete, or forbid the end of one that is.
inline void check_format(const generate_options& options, const model_info& info) {
  require(options.format->vocab_size() == info.vocab_size,
          "the format was made for a vocabulary of {}; the model's has {}", options.format->vocab_size(),
          info.vocab_size);
  const auto refuse = [](bool is_set, std::string_view name) {
    require(!is_set, "a request with a format takes no {}", name);
  };
  refuse(!options.stop.empty(), "stop strings");
  refuse(!options.stop_token_ids.empty(), "stop_token_ids");
  refuse(!options.allowed_token_ids.empty(), "allowed_token_ids");
  refuse(options.min_tokens > 0, "min_tokens");
  refuse(options.ignore_eos, "ignore_eos");
}

inline void check_lists(const generate_options& options, const model_info& info) {
  require_between("the number of biases", std::ssize(options.biases), 0, request_limits::biases);
  require_between("the number of stop_token_ids", std::ssize(options.stop_token_ids), 0,
                  request_limits::stop_tokens);
  require_between("the number of bad_words", std::ssize(options.bad_words), 0, request_limits::bad_words);
  require_between("the number of stop strings", std::ssize(options.stop), 0, request_limits::stop_strings);
  for (const logit_bias& bias : options.biases) {
    require_known({&bias.token, 1}, info, "biases: token id");
    require(!std::isnan(bias.value), "biases: the value for token {} is not a number", bias.token);
  }
  require_known(options.stop_token_ids, info, "stop_token_ids: token id");
  require_known(options.allowed_token_ids, info, "allowed_token_ids: token id");
  for (const std::vector<token_id>& word : options.bad_words) {
    require_between("the length of a bad word", std::ssize(word), 1, request_limits::text_bytes);
    require_known(word, info, "bad_words: token id");
  }
  for (const std::string& stop : options.stop)
    require_between("the length of a stop string", std::ssize(stop), 1, request_limits::text_bytes);
  require_between("the length of id", std::ssize(options.id), 0, request_limits::text_bytes);
  require_between("the length of cache_salt", std::ssize(options.cache_salt), 0, request_limits::text_bytes);
}

}  // namespace detail

/// Throws unless the model can run `tokens`, and then `more`.
inline void check_prompt(std::span<const token_id> tokens, int more, const model_info& info) {
  require(!tokens.empty(), "the prompt is empty");
  const int cache = info.limits.pages * info.limits.page_tokens;
  require(std::ssize(tokens) + more <= info.max_context,
          "the prompt has {} tokens, which {} a context of {}{}", tokens.size(),
          more > 0 ? "leaves no room in" : "is more than", info.max_context,
          info.max_context == cache ? fmt::format(" (the cache holds {})", cache) : "");
  require_known(tokens, info);
}

/// Throws, naming the setting, unless the model can run requests with these options.
inline void check_options(const generate_options& options, const model_info& info) {
  require(options.max_tokens >= (options.prompt_logprobs ? 0 : 1), "max_tokens is {}; it must be at least 1",
          options.max_tokens);
  require_between("min_tokens", options.min_tokens, 0, options.max_tokens);
  require_between("n", options.n, 1, request_limits::samples);
  require_between("logprobs", options.logprobs.value_or(0), 0, most_top_logprobs);
  require_between("prompt_logprobs", options.prompt_logprobs.value_or(0), 0, most_top_logprobs);
  require_between("score_from", options.score_from, 1, info.max_context);
  check_sampling(sampling_of(options));
  check_sampling(penalties_of(options));
  detail::check_lists(options, info);
  if (options.beam_width != 0) detail::check_beams(options);
  if (options.format) detail::check_format(options, info);
  require(options.n == 1 || options.temperature > 0 || options.beam_width > 0,
          "n is {}, but greedy samples are all the same; set a temperature or a beam_width", options.n);
  require(options.n == 1 || !options.on_text, "on_text streams one sample; for {}, use on_update", options.n);
}

}  // namespace stagecraft
