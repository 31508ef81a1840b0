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

/// A grammar as the engine uses it. Its samples share their masks.
class grammar_format final : public output_format {
 public:
  grammar_format(std::shared_ptr<const token_index> tokens, grammar rules, rule_id root)
      : tokens_(std::move(tokens)), root_(root) {
    rules.finish();
    require(rules.rules()[root].can_match, "no text has this format");
    rules_ = std::make_shared<const grammar>(std::move(rules));
    shared_ = std::make_shared<shared_cache>(*this);
    const state_id first = shared_->masks.machine.start();
    require(!shared_->masks.machine.is_final(first), "only the empty text has this format");
    shared_->masks.mask(first);
  }

  [[nodiscard]] int vocab_size() const override { return static_cast<int>(tokens_->bytes.size()); }

  [[nodiscard]] std::unique_ptr<format_cursor> start() const override {
    const std::scoped_lock lock(mutex_);
    if (shared_->is_crowded()) shared_ = std::make_shared<shared_cache>(*this);
    return std::make_unique<cursor>(shared_);
  }

 private:
  struct shared_cache {
    explicit shared_cache(const grammar_format& of) : masks(of.tokens_, of.rules_, of.root_) {}

    /// Then it is left to the samples that are using it.
    bool is_crowded() {
      const std::scoped_lock lock(mutex);
      return masks.machine.size_bytes() > automaton::max_bytes / 4;
    }

    std::mutex mutex;
    mask_cache masks;
  };

  class cursor final : public format_cursor {
   public:
    explicit cursor(std::shared_ptr<shared_cache> cache) : cache_(std::move(cache)) {
      const std::scoped_lock lock(cache_->mutex);
      state_ = cache_->masks.machine.start();
      mask_ = cache_->masks.mask(state_);
    }

    const std::uint32_t* allowed() override { return mask_->allowed.data(); }

    bool prepare() noexcept override try {
      if (cache_->is_crowded()) return false;
      const std::scoped_lock lock(cache_->mutex);
      while (prepared_ < mask_->successors.size()) {
        const state_id next = mask_->successors[prepared_++];
        if (cache_->masks.has_mask(next)) continue;
        cache_->masks.mask(next);
        return true;
      }
      return false;
    } catch (const std::exception&) {
      return false;  // It counts only if a token does lead there.
    }

    bool take(token_id token) override {
      const std::scoped_lock lock(cache_->mutex);
      state_ = cache_->masks.after(state_, token);
      require(state_ != automaton::dead, "token {} does not fit the format", token);
      if (cache_->masks.machine.is_final(state_)) return true;
      mask_ = cache_->masks.mask(state_);
      prepared_ = 0;
      return false;
    }

   private:
    std::shared_ptr<shared_cache> cache_;
    state_id state_ = automaton::dead;
    std::shared_ptr<const token_mask> mask_;
    std::size_t prepared_ = 0;
  };

  std::shared_ptr<const token_index> tokens_;
  std::shared_ptr<const grammar> rules_;
  rule_id root_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<shared_cache> shared_;
};

}  // namespace stagecraft::detail::grammars
