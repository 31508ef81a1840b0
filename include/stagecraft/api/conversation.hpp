#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/api/chat.hpp"

namespace stagecraft {

/// A chat that remembers its turns, and forgets the oldest when they outgrow the context. The model must
/// outlive it and stay where it is.
class conversation {
 public:
  explicit conversation(language_model& llm, std::string_view system = {}, chat_options options = {})
      : llm_(&llm), options_(std::move(options)) {
    if (!system.empty()) history_->messages.push_back(message("system", system));
  }
  conversation(conversation&&) = default;
  conversation& operator=(conversation&&) = default;

  /// Starts the reply to a user's message. By the time that its result is ready, both are in the history: an
  /// aborted reply as far as it came. A turn that fails leaves the history as it was.
  request_handle say(std::string_view text, const reply_settings& settings = {}) {
    const std::scoped_lock lock(history_->mutex);
    require(!history_->is_replying, "the conversation's last reply has not ended");
    nlohmann::ordered_json messages = history_->messages;
    messages.push_back(message("user", text));
    const std::vector<token_id> prompt = fit(messages, reply_options(*llm_, settings).max_tokens);
    generate_options options = reply_options(*llm_, settings, prompt.size());
    options.on_finish = [past = history_, messages](std::size_t, const generation& reply,
                                                    const std::exception_ptr& failure) {
      const std::scoped_lock finishing(past->mutex);
      past->is_replying = false;
      if (failure) return;
      past->forgotten += past->messages.size() + 1 - messages.size();
      past->messages = messages;
      past->messages.push_back(message("assistant", reply.text));
    };
    request_handle handle = llm_->submit(prompt, options);
    history_->is_replying = true;
    return handle;
  }

  [[nodiscard]] nlohmann::ordered_json messages() const {
    const std::scoped_lock lock(history_->mutex);
    return history_->messages;
  }

  /// How many messages have been dropped so far.
  [[nodiscard]] std::size_t forgotten() const {
    const std::scoped_lock lock(history_->mutex);
    return history_->forgotten;
  }

 private:
  struct history {
    std::mutex mutex;
    nlohmann::ordered_json messages = nlohmann::ordered_json::array();
    std::size_t forgotten = 0;
    bool is_replying = false;
  };

  /// Dropping a turn spoils the cached prefix, so it drops enough to last for some turns.
  std::vector<token_id> fit(nlohmann::ordered_json& messages, int max_tokens) const {
    const int context = llm_->info().max_context;
    std::vector<token_id> prompt = chat_prompt(*llm_, messages, options_);
    if (std::ssize(prompt) + std::min(max_tokens, context / 4) <= context) return prompt;
    const std::size_t first = messages[0]["role"] == "system" ? 1 : 0;
    while (std::ssize(prompt) > context / 2 && messages.size() > first + 1) {
      messages.erase(first);
      messages.erase(first);
      prompt = chat_prompt(*llm_, messages, options_);
    }
    return prompt;
  }

  language_model* llm_;
  chat_options options_;
  std::shared_ptr<history> history_ = std::make_shared<history>();
};

}  // namespace stagecraft
