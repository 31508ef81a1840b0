#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/api/chat.hpp"
#include "stagecraft/program/template_marks.hpp"

namespace stagecraft {

/// Runs programs on a model, which must outlive it and stay where it is.
class model_backend final : public program_backend {
 public:
  explicit model_backend(language_model& llm) : llm_(llm), vocabulary_(llm.vocabulary()) {}

  void generate(const program_prompt& prompt, generate_options options, answer give) override {
    if (has_roles(prompt) && !options.format && !options.ignore_eos) {
      const std::vector<token_id> ending =
          vocabulary_.encode(marks(chat_role::assistant, false).suffix, false);
      if (!ending.empty() && vocabulary_.bytes_of(ending[0]).empty())
        options.stop_token_ids.push_back(ending[0]);
    }
    options.on_finish = [give = std::move(give)](std::size_t, const generation& result,
                                                 const std::exception_ptr& failure) {
      give(result.text, failure_of(result, failure));
    };
    llm_.submit(encode(prompt), options);
  }

  void select(const program_prompt& prompt, const std::vector<std::string>& choices, answer give) override {
    const std::vector<token_id> before = encode(prompt);
    require(!before.empty(), "select needs some text before it");
    const auto tally = std::make_shared<ballot>(choices, std::move(give));
    for (std::size_t i = 0; i < choices.size(); ++i) {
      try {
        program_prompt whole = prompt;
        whole.append(choices[i], false);
        const std::vector<token_id> ids = encode(whole);
        const auto first_new = static_cast<int>(std::ranges::mismatch(ids, before).in1 - ids.begin());
        generate_options scoring{.max_tokens = 0, .prompt_logprobs = 0, .score_from = std::max(first_new, 1)};
        scoring.on_finish = [tally, i](std::size_t, const generation& result,
                                       const std::exception_ptr& failure) {
          tally->count(i, result.prompt_logprobs, failure_of(result, failure));
        };
        llm_.submit(ids, scoring);
      } catch (const std::exception&) {
        tally->count(i, {}, std::current_exception());
      }
    }
  }

  role_marks marks(chat_role role, bool is_first) override {
    const std::scoped_lock lock(mutex_);
    const std::pair key(role, is_first);
    if (!marks_.contains(key)) marks_.emplace(key, marks_of(chat_template_of(llm_), role, is_first));
    return marks_.at(key);
  }

  bool help() override { return !llm_.runs_by_itself() && llm_.step(); }

 private:
  /// Answers when every choice has been scored.
  class ballot {
   public:
    ballot(std::vector<std::string> choices, answer give)
        : choices_(std::move(choices)), give_(std::move(give)), means_(choices_.size()) {}

    void count(std::size_t index, const std::vector<scored_token>& tokens,
               const std::exception_ptr& failure) {
      std::unique_lock lock(mutex_);
      double sum = 0;
      for (const scored_token& token : tokens) sum += token.logprob;
      means_[index] = tokens.empty() ? -HUGE_VAL : sum / static_cast<double>(tokens.size());
      if (!failure_) failure_ = failure;
      if (++counted_ < choices_.size()) return;
      lock.unlock();
      give_(choices_[std::ranges::max_element(means_) - means_.begin()], failure_);
    }

   private:
    std::vector<std::string> choices_;
    answer give_;
    std::mutex mutex_;
    std::vector<double> means_;
    std::size_t counted_ = 0;
    std::exception_ptr failure_;
  };

  static std::exception_ptr failure_of(const generation& result, const std::exception_ptr& failure) {
    const bool is_cut = !failure && result.finish == finish_reason::abort;
    return is_cut ? std::make_exception_ptr(error("the program's request was aborted")) : failure;
  }

  static bool has_roles(const program_prompt& prompt) {
    return std::find(prompt.is_plain.begin(), prompt.is_plain.end(), false) != prompt.is_plain.end();
  }

  /// A template writes its own BOS.
  [[nodiscard]] std::vector<token_id> encode(const program_prompt& prompt) const {
    return vocabulary_.encode_marked(prompt.text, prompt.is_plain, !has_roles(prompt));
  }

  language_model& llm_;
  const tokenizer& vocabulary_;
  std::mutex mutex_;
  std::map<std::pair<chat_role, bool>, role_marks> marks_;
};

}  // namespace stagecraft
