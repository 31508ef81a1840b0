#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/job.hpp"

namespace stagecraft {

/// Beam search as transformers does it. Each beam is a strand, and a beam that splits shares its pages.
class beam_job final : public job {
 public:
  using job::job;

  void start(scheduler& queue) override {
    strand& first = begin(0);
    first.runs_ahead = false;
    queue.add(first);
    beams_.push_back({&first});
  }

 private:
  /// A beam's last token, and through `before` all the others.
  struct link {
    int before = -1;
    scored_token token;
  };

  struct beam {
    strand* run = nullptr;
    int last = -1;
    double logprob = 0;
    std::vector<token_logprob> successors = {};
  };

  struct candidate {
    const beam* parent;
    token_logprob next;
    double logprob;
  };

  struct hypothesis {
    int last;
    double score;
    finish_reason finish;
  };

  [[nodiscard]] int width() const { return options().beam_width; }
  [[nodiscard]] int listed() const { return std::max(2 * width(), options().logprobs.value_or(0)); }
  [[nodiscard]] double score_of(double logprob) const {
    return logprob / std::pow(std::max(made_, 1), options().length_penalty);
  }

  void describe_draw(const strand& /*of*/, int /*made*/, chunk& part) override { part.logprobs = listed(); }

  void take_draw(strand& from, const step_output& output, scheduler& queue) override {
    require_finite(output.result.token);
    beams_[from.index].successors = output.scored(output.result.token, listed()).top;
    if (++reported_ == std::ssize(beams_)) advance(queue);
  }

  [[nodiscard]] std::vector<candidate> best_candidates() const {
    std::vector<candidate> all;
    for (const beam& parent : beams_) {
      for (const token_logprob& next : parent.successors)
        all.push_back({&parent, next, parent.logprob + next.logprob});
    }
    std::ranges::stable_sort(all, std::greater<>(), &candidate::logprob);
    all.resize(std::min<std::size_t>(all.size(), 2UL * width()));
    return all;
  }

  int add_link(const candidate& chosen) {
    const std::vector<token_logprob>& top = chosen.parent->successors;
    const auto count = std::min<std::ptrdiff_t>(options().logprobs.value_or(0), std::ssize(top));
    links_.push_back({chosen.parent->last, {chosen.next, {top.begin(), top.begin() + count}}});
    return static_cast<int>(links_.size()) - 1;
  }

  void keep(const hypothesis& ended) {
    finished_.insert(std::ranges::upper_bound(finished_, ended.score, std::greater<>(), &hypothesis::score),
                     ended);
    if (std::ssize(finished_) > width()) finished_.pop_back();
  }

  void advance(scheduler& queue) {
    ++made_;
    reported_ = 0;
    std::vector<beam> next;
    int rank = 0;
    for (const candidate& chosen : best_candidates()) {
      const bool stops = is_end_token(chosen.next.token) || is_stop_token(chosen.next.token);
      if (stops || made_ == most_tokens()) {
        if (rank < width())
          keep({add_link(chosen), score_of(chosen.logprob),
                stops ? finish_reason::stop : finish_reason::length});
      } else if (std::ssize(next) < width()) {
        next.push_back({chosen.parent->run, add_link(chosen), chosen.logprob});
      }
      ++rank;
    }
    if (!next.empty() && std::ssize(finished_) == width() &&
        score_of(next.front().logprob) <= finished_.back().score)
      next.clear();

    // A parent's strand goes to its first child. The others copy it before any takes its token.
    std::vector<bool> inherited(beams_.size());
    for (beam& child : next) {
      const int parent = child.run->index;
      if (inherited[parent]) child.run = &fork(*child.run, queue);
      inherited[parent] = true;
    }
    for (std::size_t i = 0; i < beams_.size(); ++i) {
      if (!inherited[i]) end(*beams_[i].run, queue);
    }
    beams_ = std::move(next);
    for (int i = 0; i < std::ssize(beams_); ++i) {
      beams_[i].run->index = i;
      beams_[i].run->tokens.push_back(links_[beams_[i].last].token.token);
    }
  }

  /// Beams that are still live rank with the finished ones, as aborted.
  void flush() override {
    for (const beam& unfinished : beams_)
      keep({unfinished.last, score_of(unfinished.logprob), finish_reason::abort});
    for (int sample = 0; sample < std::min(options().n, static_cast<int>(finished_.size())); ++sample) {
      const hypothesis& ended = finished_[sample];
      std::vector<const scored_token*> tokens;
      for (int at = ended.last; at >= 0; at = links_[at].before) tokens.push_back(&links_[at].token);
      const std::unique_ptr<transcript> words =
          context().make_transcript ? context().make_transcript(options()) : nullptr;
      std::string text;
      std::for_each(tokens.rbegin(), tokens.rend(), [&](const scored_token* token) {
        if (words && is_spelled(token->token)) words->push(token->token, false, text);
        results().add(sample, *token, "", std::nullopt);
      });
      if (words) words->finish(text);
      results().add(sample, {}, text, ended.finish, ended.score);
    }
  }

  std::vector<beam> beams_;
  std::vector<link> links_;
  std::vector<hypothesis> finished_;  ///< The best first.
  int made_ = 0;
  int reported_ = 0;
};

}  // namespace stagecraft
