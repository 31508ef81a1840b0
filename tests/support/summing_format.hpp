#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "stagecraft/engine/request.hpp"

namespace stagecraft::test {

/// A format whose every mask depends on all the tokens before, so that a stale one changes the text. It
/// allows the tokens below 10 that share their sum's remainder by three, and ends once the sum passes 40.
class summing_format final : public output_format {
 public:
  explicit summing_format(int vocabulary) : vocabulary_(vocabulary) {}

  [[nodiscard]] int vocab_size() const override { return vocabulary_; }
  [[nodiscard]] std::unique_ptr<format_cursor> start() const override {
    return std::make_unique<cursor>(vocabulary_);
  }

 private:
  class cursor final : public format_cursor {
   public:
    explicit cursor(int vocabulary) : mask_((vocabulary + 31) / 32) {}

    const std::uint32_t* allowed() noexcept override {
      mask_[0] = (0b1001001001U << (sum_ % 3)) % 1024;
      return mask_.data();
    }
    bool prepare() noexcept override { return false; }
    bool take(token_id token) override { return (sum_ += token) > 40; }

   private:
    std::vector<std::uint32_t> mask_;
    int sum_ = 1;
  };

  int vocabulary_;
};

}  // namespace stagecraft::test
