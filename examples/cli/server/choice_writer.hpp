#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "api_call.hpp"
#include "api_error.hpp"
#include "stagecraft/text/reply_parser.hpp"
#include "stagecraft/text/tokenizer.hpp"

namespace cli {

/// Writes one of a response's `choices`: whole, or as the pieces of a stream.
class choice_writer {
 public:
  static constexpr float least_logprob = -9999;

  /// The call and the vocabulary must outlive it.
  choice_writer(const api_call& call, const stagecraft::tokenizer& vocabulary, std::size_t index)
      : call_(&call), vocabulary_(&vocabulary), index_(index), parser_(call.tools, call.starts_reasoning) {}

  /// What has been made since the last call. Null if there is nothing to tell yet.
  json write(const stagecraft::update& news, std::span<const stagecraft::scored_token> prompt_scores = {}) {
    json choice{{"index", index_}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
    const bool has_text =
        call_->is_chat ? write_chat(news, choice) : write_completion(news, prompt_scores, choice);
    if (!has_text && !news.finish && news.logprobs.empty()) return nullptr;
    is_first_ = false;
    if (news.finish)
      choice["finish_reason"] =
          calls_ > 0 && news.finish == stagecraft::finish_reason::stop ? "tool_calls" : name_of(*news.finish);
    return choice;
  }

 private:
  /// Part of a character is spelled as OpenAI spells it.
  [[nodiscard]] std::string spelling(stagecraft::token_id token) const {
    std::string bytes = vocabulary_->bytes_of(token, false);
    if (vocabulary_->decode_continuation({&token, 1}, false) == bytes) return bytes;
    std::string escaped = "bytes:";
    for (const unsigned char byte : bytes) escaped += fmt::format("\\x{:02x}", byte);
    return escaped;
  }

  /// It comes back in the next request, and Mistral's templates take only nine letters and digits.
  static std::string new_call_id() {
    constexpr std::string_view alphabet = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    std::random_device random;
    std::string id(9, '0');
    for (char& letter : id) letter = alphabet[random() % alphabet.size()];
    return id;
  }

  static float finite(float logprob) { return logprob > least_logprob ? logprob : least_logprob; }

  bool write_completion(const stagecraft::update& news,
                        std::span<const stagecraft::scored_token> prompt_scores, json& choice) {
    const bool echoes = is_first_ && !call_->echoes.empty();
    choice["text"] = echoes ? call_->echoes[news.prompt] + news.text : news.text;
    if (!call_->options.logprobs) return echoes || !news.text.empty();
    json scores;
    for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"})
      scores[key] = json::array();
    const auto add = [&](stagecraft::token_id token, json logprob, json top) {
      scores["tokens"].push_back(spelling(token));
      scores["token_logprobs"].push_back(std::move(logprob));
      scores["top_logprobs"].push_back(std::move(top));
      scores["text_offset"].push_back(characters_);
      characters_ += std::ranges::count_if(vocabulary_->bytes_of(token),
                                           [](char byte) { return (byte & 0xC0) != 0x80; });
    };
    const auto add_scored = [&](const stagecraft::scored_token& scored) {
      json top = json::object();
      for (const auto& [token, logprob] : scored.top) top.emplace(spelling(token), finite(logprob));
      top.emplace(spelling(scored.token), finite(scored.logprob));
      add(scored.token, finite(scored.logprob), std::move(top));
    };
    if (echoes) add(call_->prompts[news.prompt].front(), nullptr, nullptr);
    std::ranges::for_each(prompt_scores, add_scored);
    std::ranges::for_each(news.logprobs, add_scored);
    choice["logprobs"] = std::move(scores);
    return true;
  }

  bool write_chat(const stagecraft::update& news, json& choice) {
    const bool is_verbatim = call_->options.format && call_->tools.empty();
    const stagecraft::reply_parts parts = is_verbatim ? stagecraft::reply_parts{"", news.text, {}}
                                                      : parser_.push(news.text, news.finish.has_value());
    json message = json::object();
    if (is_first_)
      message = {
          {"role", "assistant"}, {"content", parts.calls.empty() ? json("") : json()}, {"refusal", nullptr}};
    if (!parts.content.empty()) message["content"] = parts.content;
    if (!parts.reasoning.empty()) message["reasoning_content"] = parts.reasoning;
    for (const auto& [name, arguments] : parts.calls) {
      if (calls_ > 0 && !call_->allows_several_calls) break;
      json call{{"id", new_call_id()},
                {"type", "function"},
                {"function", {{"name", name}, {"arguments", arguments}}}};
      if (call_->streams) call["index"] = calls_;
      message["tool_calls"].push_back(std::move(call));
      ++calls_;
    }
    const bool has_text = !message.empty();
    choice[call_->streams ? "delta" : "message"] = std::move(message);
    if (call_->options.logprobs)
      choice["logprobs"] = {{"content", chat_scores(news.logprobs)}, {"refusal", nullptr}};
    return has_text;
  }

  [[nodiscard]] json chat_scores(std::span<const stagecraft::scored_token> tokens) const {
    const auto entry_of = [&](const stagecraft::token_logprob& scored) {
      json bytes = json::array();
      for (const unsigned char byte : vocabulary_->bytes_of(scored.token, false)) bytes.push_back(byte);
      return json{{"token", spelling(scored.token)}, {"logprob", finite(scored.logprob)}, {"bytes", bytes}};
    };
    json entries = json::array();
    for (const stagecraft::scored_token& scored : tokens) {
      json& top = entries.emplace_back(entry_of(scored))["top_logprobs"] = json::array();
      for (const stagecraft::token_logprob& other : scored.top) top.push_back(entry_of(other));
    }
    return entries;
  }

  const api_call* call_;
  const stagecraft::tokenizer* vocabulary_;
  std::size_t index_;
  stagecraft::reply_parser parser_;
  bool is_first_ = true;
  int calls_ = 0;
  std::ptrdiff_t characters_ = 0;
};

}  // namespace cli
