#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <filesystem>
#include <memory>
#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/engine/engine.hpp"
#include "stagecraft/text/stop_strings.hpp"
#include "stagecraft/text/text_stream.hpp"
#include "stagecraft/text/tokenizer.hpp"

namespace stagecraft {

struct text_score {
  std::vector<token_id> token_ids;
  std::vector<float> logprobs;  ///< One for each token after the first.
  double perplexity = 0;
};

struct chat_options;
struct reply_settings;

namespace detail {

class chat_setup;

/// What a model needs for text.
struct model_text {
  explicit model_text(tokenizer&& own) : vocabulary(std::move(own)) {}

  const tokenizer vocabulary;
  std::filesystem::path folder;
  std::mutex mutex;
  std::shared_ptr<const chat_setup> chat;  ///< Read at the first chat.
};

class decoded_transcript final : public transcript {
 public:
  decoded_transcript(const tokenizer& vocabulary, const generate_options& options)
      : stream_(vocabulary), stops_(options.stop, options.include_stop) {}

  bool push(token_id token, bool may_stop, std::string& text) override {
    stopped_ = stops_.push(stream_.push(token), may_stop, text);
    return stopped_;
  }

  void finish(std::string& text) override {
    if (stopped_) return;
    stops_.finish(text);
    text += stream_.finish();
  }

 private:
  text_stream stream_;
  stop_strings stops_;
  bool stopped_ = false;
};

}  // namespace detail

/// An engine with its tokenizer, so that requests may be text.
class language_model : public engine {
 public:
  /// `folder` holds the chat template and the sampling defaults.
  language_model(std::unique_ptr<model> source, std::optional<tokenizer> vocabulary,
                 std::vector<token_id> end_tokens, const engine_options& options = {},
                 const std::filesystem::path& folder = {})
      : language_model(std::move(source), std::move(end_tokens), options,
                       text_of(std::move(vocabulary), folder)) {}

  using engine::generate;
  using engine::submit;

  [[nodiscard]] bool has_tokenizer() const { return text_ != nullptr; }

  [[nodiscard]] const tokenizer& vocabulary() const {
    require_text();
    return text_->vocabulary;
  }

  [[nodiscard]] std::vector<token_id> encode(std::string_view text) const {
    return vocabulary().encode(text);
  }

  generation generate(std::string_view prompt, const generate_options& options = {}) {
    return generate(encode(prompt), options);
  }

  request_handle submit(std::string_view prompt, const generate_options& options = {}) {
    return submit(encode(prompt), options);
  }

  std::vector<generation> generate_batch(std::span<const std::vector<token_id>> prompts,
                                         const generate_options& options = {}) {
    return engine::generate_batch(prompts, options);
  }

  /// It takes only containers of strings, so that `{}` still means no ids.
  template <std::ranges::sized_range Texts>
    requires std::convertible_to<std::ranges::range_value_t<Texts>, std::string_view>
  std::vector<generation> generate_batch(const Texts& texts, const generate_options& options = {}) {
    std::vector<std::vector<token_id>> prompts(std::ranges::size(texts));
    std::ranges::transform(texts, prompts.begin(), [&](std::string_view text) { return encode(text); });
    return generate_batch(prompts, options);
  }

  /// The assistant's reply. It is a template so that only files that include api/chat.hpp compile Jinja.
  template <class Setup = detail::chat_setup, class Settings = reply_settings, class Options = chat_options>
  generation chat(const nlohmann::ordered_json& messages, const Settings& settings = {},
                  const Options& options = {}) {
    static_assert(requires { sizeof(Setup); }, "stagecraft: chat needs stagecraft/api/chat.hpp");
    return Setup::reply(*this, messages, settings, options);
  }

  text_score score(std::string_view text) { return score(encode(text)); }

  text_score score(std::span<const token_id> ids) {
    require(ids.size() >= 2, "scoring needs at least 2 tokens; the text has {}", ids.size());
    generation scored = generate(ids, {.max_tokens = 0, .prompt_logprobs = 0});
    require_whole(scored);
    text_score result{std::move(scored.prompt_token_ids), {}};
    double sum = 0;
    for (const scored_token& token : scored.prompt_logprobs)
      sum += result.logprobs.emplace_back(token.logprob);
    result.perplexity = std::exp(-sum / static_cast<double>(result.logprobs.size()));
    return result;
  }

  /// The logits after each token, as [ids][vocab_size].
  std::vector<float> logits(std::span<const token_id> ids) { return forward(ids).logits.values; }

 private:
  friend class detail::chat_setup;

  language_model(std::unique_ptr<model> source, std::vector<token_id> end_tokens,
                 const engine_options& options, const std::shared_ptr<detail::model_text>& text)
      : engine(std::move(source), std::move(end_tokens), options, transcripts_of(text), speller_of(text)),
        text_(text.get()) {}

  static std::shared_ptr<detail::model_text> text_of(std::optional<tokenizer> vocabulary,
                                                     const std::filesystem::path& folder) {
    if (!vocabulary) return nullptr;
    auto text = std::make_shared<detail::model_text>(*std::move(vocabulary));
    if (!folder.empty()) text->folder = std::filesystem::absolute(folder);
    return text;
  }

  static transcript_maker transcripts_of(const std::shared_ptr<detail::model_text>& text) {
    if (!text) return {};
    return [text](const generate_options& options) {
      return std::make_unique<detail::decoded_transcript>(text->vocabulary, options);
    };
  }

  static token_speller speller_of(const std::shared_ptr<detail::model_text>& text) {
    if (!text) return {};
    return [text](token_id token) { return text->vocabulary.bytes_of(token, false); };
  }

  detail::model_text* text_;  ///< The engine owns it, since callbacks may use it until the engine has gone.
};

}  // namespace stagecraft
