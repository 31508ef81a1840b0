#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/check_request.hpp"
#include "stagecraft/engine/job.hpp"
#include "stagecraft/kernels/native/sampler.hpp"

namespace stagecraft {

/// Draws `n` independent samples. They share the prompt through the scheduler.
class sampling_job final : public job {
 public:
  using job::job;

  [[nodiscard]] pace needs() const override { return options().processor ? pace::awaited : pace::queued; }

  const std::uint32_t* mask_of(const strand& of) override { return samples_[of.index].place->allowed(); }

  bool prepare(const strand& of) override { return options().format && samples_[of.index].place->prepare(); }

  /// One set of rules serves a whole chunk, so they must not depend on a guess, nor pass `min_tokens`.
  [[nodiscard]] draft describe_draft(const strand& of, int position) const override {
    if (!of.runs_ahead || options().format) return {};
    const int made = position + 1 - prompt_length();
    draft wanted{.tokens = of.tokens,
                 .planned_length = of.planned_length,
                 .sampling = settings_of(of),
                 .penalties = penalties_of(options()),
                 .most = (made < options().min_tokens ? options().min_tokens : most_tokens()) - made - 1};
    wanted.penalties.prompt.size = prompt_length();
    return wanted;
  }

  void start(scheduler& queue) override {
    if (!options().allowed_token_ids.empty()) allowed_.resize(ceil_div(context().info.vocab_size, 32));
    for (const token_id token : options().allowed_token_ids) allowed_[token / 32] |= 1U << (token % 32);
    const bool reads_last_token =
        needs() == pace::awaited ||
        std::ranges::any_of(options().bad_words, [](const auto& word) { return word.size() > 1; });
    samples_.resize(options().n);
    for (int i = 0; i < options().n; ++i) {
      if (context().make_transcript) samples_[i].text = context().make_transcript(options());
      if (options().format) samples_[i].place = options().format->start();
      strand& added = begin(i);
      added.runs_ahead = !reads_last_token;
      queue.add(added);
    }
  }

 private:
  struct sample {
    std::unique_ptr<transcript> text;  ///< Until it finishes.
    std::vector<logit_bias> biases;
    std::unique_ptr<format_cursor> place;
  };

  struct ending {
    int sample;
    scored_token token;
    std::string text;
    finish_reason finish;
  };

  [[nodiscard]] std::span<const token_id> made_by(const strand& of) const {
    return std::span(of.tokens).subspan(prompt_length());
  }

  [[nodiscard]] sampling_settings settings_of(const strand& of) const {
    sampling_settings settings = sampling_of(options());
    settings.seed += of.index;
    return settings;
  }

  logit_rules rules_of(const strand& of, int made) {
    std::vector<logit_bias>& biases = samples_[of.index].biases;
    biases = options().biases;
    const auto ban = [&](token_id token) { biases.push_back({token, -INFINITY}); };
    if (made < options().min_tokens) {
      if (!options().ignore_eos) std::ranges::for_each(context().end_tokens, ban);
      std::ranges::for_each(options().stop_token_ids, ban);
    }
    for (const std::vector<token_id>& word : options().bad_words) {
      if (word.size() <= of.tokens.size() + 1 &&
          std::equal(word.rbegin() + 1, word.rend(), of.tokens.rbegin()))
        ban(word.back());
    }
    logit_rules rules = penalties_of(options());
    rules.prompt = {of.tokens.data(), prompt_length()};
    rules.biases = {biases.data(), static_cast<int>(biases.size())};
    rules.allowed = allowed_.empty() ? nullptr : allowed_.data();
    return rules;
  }

  void describe_draw(const strand& of, int made, chunk& part) override {
    if (options().processor) return;
    part.sampling = settings_of(of);
    part.logprobs = options().logprobs.value_or(-1);
    part.rules = rules_of(of, made);
    part.late_mask = options().format && context().info.feeds_back();
    if (options().format && !part.late_mask) part.rules.allowed = mask_of(of);
  }

  /// The user's processor runs on the host, and so does the rest of this draw.
  scored_token draw_here(const strand& of, const step_output& output) {
    const std::vector<float> raw = output.source.logits(output.row, 1);
    std::vector<float> logits = raw;
    const std::span<const token_id> made = made_by(of);
    logit_rules rules = rules_of(of, static_cast<int>(made.size()));
    if (options().format) rules.allowed = mask_of(of);
    rules.output = {made.data(), static_cast<int>(made.size())};
    native_kernels::apply_rules(rules, logits);
    options().processor(made, logits);
    scored_token drawn{
        {native_kernels::draw(logits, {settings_of(of), static_cast<int>(of.tokens.size()) - 1})}};
    if (const std::optional<int> count = options().logprobs) {
      const native_kernels::log_softmax describe(raw);
      drawn.logprob = describe(drawn.token).logprob;
      drawn.top.resize(*count);
      describe.list_best(drawn.top);
      std::erase(drawn.top, token_logprob{});
    }
    return drawn;
  }

  void take_draw(strand& from, const step_output& output, scheduler& queue) override {
    if (most_tokens() == 0) return finish_with({from.index, {}, "", finish_reason::length}, from, queue);
    if (options().processor) require_finite(output.result.token);
    scored_token drawn = options().processor
                             ? draw_here(from, output)
                             : output.scored(output.result.token, options().logprobs.value_or(0));
    const token_id token = drawn.token;
    sample& own = samples_[from.index];
    require(
        token != no_token || (own.biases.empty() && allowed_.empty() && !own.place && !options().processor),
        "no token can be drawn: the request's settings forbid them all, or the logits are not finite");
    require_finite(token);
    from.tokens.push_back(token);

    const auto made = std::ssize(made_by(from));
    std::string text;
    const bool has_stop_string =
        own.text && is_spelled(token) && own.text->push(token, made >= options().min_tokens, text);
    std::optional<finish_reason> finish;
    if (made == most_tokens()) finish = finish_reason::length;
    if (has_stop_string || is_end_token(token) || is_stop_token(token) ||
        (own.place && own.place->take(token)))
      finish = finish_reason::stop;
    if (finish && own.text) std::exchange(own.text, nullptr)->finish(text);
    if (finish) return finish_with({from.index, std::move(drawn), std::move(text), *finish}, from, queue);
    results().add(from.index, std::move(drawn), text, std::nullopt);
  }

  /// The last sample's end waits for `flush`, so that a reader who sees it finds the request's id free.
  void finish_with(ending last, strand& from, scheduler& queue) {
    end(from, queue);
    last_ = std::move(last);
    if (!is_over()) tell_ending();
  }

  void tell_ending() {
    if (auto told = std::exchange(last_, std::nullopt))
      results().add(told->sample, std::move(told->token), told->text, told->finish);
  }

  void flush() override {
    tell_ending();
    for (int i = 0; i < std::ssize(samples_); ++i) {
      std::string text;
      if (samples_[i].text) samples_[i].text->finish(text);
      if (!text.empty()) results().add(i, {}, text, finish_reason::abort);
    }
  }

  std::vector<sample> samples_;
  std::optional<ending> last_;
  std::vector<std::uint32_t> allowed_;
};

}  // namespace stagecraft
