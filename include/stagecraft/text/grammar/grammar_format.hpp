#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>

#include "stagecraft/engine/request.hpp"
#include "stagecraft/text/grammar/mask_cache.hpp"

namespace stagecraft::detail::grammars {

/// A grammar as the engine uses it. Its samples share one cache of masks, and move to a new one when that is
/// crowded. It must be held by a `shared_ptr`.
class grammar_format final : public output_format, public std::enable_shared_from_this<grammar_format> {
 public:
  /// Every request waits while a mask is made, so a sample may take only this much effort on the whole.
  static constexpr std::int64_t first_effort = 1 << 22;
  static constexpr int effort_per_token = 1 << 13;

  grammar_format(std::shared_ptr<const token_index> tokens, grammar rules, rule_id root)
      : tokens_(std::move(tokens)), root_(root) {
    rules.finish();
    require(rules.rules()[root].can_match(), "no text has this format");
    rules_ = std::make_shared<const grammar>(std::move(rules));
    shared_ = std::make_shared<shared_cache>(*this);
    const state_id first = shared_->masks.machine.start();
    require(!shared_->masks.machine.is_final(first), "only the empty text has this format");
    shared_->masks.mask(first);
  }

  [[nodiscard]] int vocab_size() const override { return static_cast<int>(tokens_->bytes.size()); }

  [[nodiscard]] std::unique_ptr<format_cursor> start() const override {
    return std::make_unique<cursor>(shared_from_this());
  }

 private:
  struct shared_cache {
    explicit shared_cache(const grammar_format& of) : masks(of.tokens_, of.rules_, of.root_) {}

    bool is_crowded() {
      const std::scoped_lock lock(mutex);
      return masks.machine.size_bytes() > automaton::max_bytes / 4;
    }

    std::mutex mutex;
    mask_cache masks;
  };

  std::shared_ptr<shared_cache> current_cache() const {
    const std::scoped_lock lock(mutex_);
    if (shared_->is_crowded()) shared_ = std::make_shared<shared_cache>(*this);
    return shared_;
  }

  class cursor final : public format_cursor {
   public:
    explicit cursor(std::shared_ptr<const grammar_format> format)
        : format_(std::move(format)), cache_(format_->current_cache()) {
      const std::scoped_lock lock(cache_->mutex);
      state_ = cache_->masks.machine.start();
      mask_ = cache_->masks.mask(state_);
    }

    const std::uint32_t* allowed() noexcept override { return mask_->allowed.data(); }

    bool prepare() noexcept override {
      if (guessing_effort_ < 0 || cache_->is_crowded()) return false;
      const std::scoped_lock lock(cache_->mutex);
      mask_cache& masks = cache_->masks;
      const std::int64_t before = masks.machine.effort();
      try {
        while (prepared_ < mask_->successors.size() && masks.has_mask(mask_->successors[prepared_]))
          ++prepared_;
        if (prepared_ == mask_->successors.size()) return false;
        masks.mask(mask_->successors[prepared_++]);
        guessing_effort_ -= masks.machine.effort() - before;
      } catch (const std::exception&) {
        guessing_effort_ = -first_effort;  // The error counts only if a token does lead there.
      }
      return true;
    }

    bool take(token_id token) override {
      if (cache_->is_crowded()) move_to(format_->current_cache());
      const std::scoped_lock lock(cache_->mutex);
      mask_cache& masks = cache_->masks;
      const std::int64_t before = masks.machine.effort();
      state_ = masks.after(state_, token);
      require(state_ != automaton::dead, "token {} does not fit the format", token);
      if (masks.machine.is_final(state_)) return true;
      mask_ = masks.mask(state_);
      prepared_ = 0;
      guessing_effort_ += effort_per_token;
      effort_left_ += effort_per_token - (masks.machine.effort() - before);
      require(effort_left_ >= 0, "the format is too ambiguous: its tokens take more than {} steps each",
              effort_per_token);
      return false;
    }

   private:
    void move_to(std::shared_ptr<shared_cache> next) {
      {
        const std::scoped_lock lock(cache_->mutex, next->mutex);
        next->masks.machine.renew_effort();
        state_ = next->masks.machine.copy(cache_->masks.machine, state_);
      }
      cache_ = std::move(next);
    }

    std::shared_ptr<const grammar_format> format_;
    std::shared_ptr<shared_cache> cache_;
    state_id state_ = automaton::dead;
    std::shared_ptr<const token_mask> mask_;
    std::size_t prepared_ = 0;
    std::int64_t effort_left_ = first_effort;
    std::int64_t guessing_effort_ = first_effort;  ///< What `prepare` may still take.
  };

  std::shared_ptr<const token_index> tokens_;
  std::shared_ptr<const grammar> rules_;
  rule_id root_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<shared_cache> shared_;
};

}  // namespace stagecraft::detail::grammars
