#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/engine/drafter.hpp"

namespace stagecraft {

/// Guesses with a smaller model, whose ids must mean the same. A sequence that its context or its cache has
/// no room for gets no guesses.
class model_drafter final : public drafter {
 public:
  model_drafter(std::unique_ptr<model> source, double cost)
      : model_(std::move(source)), info_(model_->info()), cost_(cost), free_(info_.limits.pages) {
    require(info_.rewinds,
            "the draft model has an operation that keeps state, which a wrong guess would spoil");
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  void propose(std::span<draft> drafts) override {
    std::vector<work> open;
    for (draft& one : drafts) {
      if (std::ssize(open) == info_.limits.sequences) break;
      const int most = std::min(one.most, info_.max_context + 1 - static_cast<int>(one.tokens.size()));
      text& own = texts_[one.sequence];
      if (most > 0 && follow(own, one.tokens, most)) open.push_back({&one, &own, most});
    }
    while (!open.empty()) {
      step(open);
      std::erase_if(open, [](const work& one) { return one.left == 0; });
    }
  }

  void forget(std::uint64_t sequence) noexcept override {
    const auto ended = texts_.extract(sequence);
    if (ended) free_.insert(free_.end(), ended.mapped().pages.begin(), ended.mapped().pages.end());
  }

  [[nodiscard]] double cost() const override { return cost_; }

 private:
  /// A sequence, with the guesses that were fed back.
  struct text {
    std::vector<token_id> tokens;
    int computed = 0;
    std::vector<int> pages;
  };

  struct work {
    draft* wanted;
    text* own;
    int left;
  };

  /// Goes back to where the guesses were last right, and takes pages for `most` more. False if it cannot.
  bool follow(text& own, std::span<const token_id> tokens, int most) {
    const auto size = static_cast<int>(tokens.size());
    const auto same = static_cast<int>(std::ranges::mismatch(tokens, own.tokens).in1 - tokens.begin());
    const std::span<const token_id> news = tokens.subspan(same);
    const int pages = ceil_div(size + most - 1, info_.limits.page_tokens);
    if (pages - std::ssize(own.pages) > std::ssize(free_)) return false;
    if (std::ranges::any_of(news, [&](token_id id) { return id >= info_.vocab_size; })) return false;
    for (; std::ssize(own.pages) < pages; free_.pop_back()) own.pages.push_back(free_.back());
    own.tokens.resize(same);
    own.tokens.insert(own.tokens.end(), news.begin(), news.end());
    own.computed = std::min({own.computed, same, size - 1});
    return true;
  }

  /// Runs as many tokens as a step holds. Each text that reaches its end gets a guess.
  void step(std::span<work> open) {
    std::vector<chunk> chunks;
    int room = info_.limits.tokens;
    for (const work& one : open) {
      const std::span<const token_id> rest = std::span(one.own->tokens).subspan(one.own->computed);
      const int count = std::min(static_cast<int>(rest.size()), room);
      if (count == 0) break;
      room -= count;
      chunks.push_back({.ids = rest.first(count),
                        .start = one.own->computed,
                        .pages = one.own->pages,
                        .outputs = count == std::ssize(rest) ? 1 : 0,
                        .sampling = one.wanted->sampling,
                        .planned_length = std::min(one.wanted->planned_length, info_.max_context),
                        .rules = one.wanted->penalties});
    }
    model_->submit(chunks);
    const std::vector<output_result> results = model_->wait();
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      open[i].own->computed += static_cast<int>(chunks[i].ids.size());
      // Only the last chunk can have been cut short, so the others' outputs are in their places.
      if (chunks[i].outputs > 0) take(open[i], results[i].token);
    }
  }

  static void take(work& one, token_id guess) {
    one.left = guess == no_token ? 0 : one.left - 1;
    if (guess != no_token) one.wanted->guesses.push_back(guess);
    if (one.left > 0) one.own->tokens.push_back(guess);
  }

  std::unique_ptr<model> model_;
  model_info info_;
  double cost_;
  std::vector<int> free_;
  std::map<std::uint64_t, text> texts_;
};

}  // namespace stagecraft
