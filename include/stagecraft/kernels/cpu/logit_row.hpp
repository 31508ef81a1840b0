#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "stagecraft/kernels/common/sampling_math.hpp"
#include "stagecraft/kernels/cpu/routines.hpp"

namespace stagecraft::cpu_kernels {

/// Answers what `native_kernels::logit_row` does. It knows the largest logit of each block of the row, and
/// passes over the blocks that cannot matter.
class logit_row {
 public:
  logit_row(std::span<const float> row, const routines& math)
      : logits(row), math_(math), tops_(ceil_div(static_cast<int>(row.size()), block_tokens)) {
    for (int block = 0; block < std::ssize(tops_); ++block)
      tops_[block] = math.largest(&logits[first_of(block)], end_of(block) - first_of(block));
    largest_ = math.largest(tops_.data(), static_cast<int>(tops_.size()));
  }

  [[nodiscard]] float largest() const { return largest_; }

  [[nodiscard]] float kth_largest(int k) const {
    const auto kth_of = [k](std::vector<float> values) {
      std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<>());
      return values[k - 1];
    };
    const float least = k <= std::ssize(tops_) ? kth_of(tops_) : -INFINITY;
    std::vector<float> candidates;
    for (int block = 0; block < std::ssize(tops_); ++block) {
      for (int token = first_of(block); tops_[block] >= least && token < end_of(block); ++token) {
        if (logits[token] >= least) candidates.push_back(logits[token]);
      }
    }
    return kth_of(std::move(candidates));
  }

  [[nodiscard]] token_id best_from(ranked_token::bits floor, const noisy_score& score) const {
    if (!(largest_ > -INFINITY)) return no_token;
    const float least = least_of(floor);
    ranked_token::bits best = ranked_token::least_with(-INFINITY);
    const auto search = [&](int block) {
      if (tops_[block] < least) return;
      // Only a token whose random bits are below `limit` can have the noise to win.
      constexpr float above_ln2 = 0.694F;
      const auto could_win = [&](int zeros) {
        return score.with_noise(tops_[block], above_ln2 * static_cast<float>(zeros + 1)) >=
               ranked_token::value_of(best);
      };
      std::uint64_t limit = std::uint64_t{1} << 32U;
      for (int zeros = 0; limit > 0 && !could_win(zeros); ++zeros) limit /= 2;
      for (int token = first_of(block); limit > 0 && token < end_of(block); ++token) {
        if (score.random_bits(token) < limit && ranked_token::make(logits[token], token) >= floor)
          best = std::max(best, ranked_token::make(score(logits[token], token), token));
      }
    };
    // The likeliest block sets a score that few others can reach.
    const auto likeliest = static_cast<int>(std::ranges::find(tops_, largest_) - tops_.begin());
    search(likeliest);
    constexpr float most_noise = 23;
    for (int block = 0; block < std::ssize(tops_); ++block) {
      if (block != likeliest && score.with_noise(tops_[block], most_noise) >= ranked_token::value_of(best))
        search(block);
    }
    return ranked_token::token_of(best);
  }

  /// Each block is summed in fp32, so this is within a few parts in ten million of the plain sum.
  [[nodiscard]] token_mass::units mass_from(ranked_token::bits floor, const token_mass& mass) const {
    const float least = least_of(floor);
    const auto unit = static_cast<float>(mass.of_any(largest_));
    // Of the tokens that tie with the floor, those from this one on are below it.
    const auto first_below = static_cast<int>(
        std::min<std::uint64_t>(std::uint64_t{~static_cast<std::uint32_t>(floor)} + 1, logits.size()));
    token_mass::units sum = 0;
    const auto add = [&](int first, int end, float from) {
      if (first < end)
        sum += static_cast<token_mass::units>(
            unit * math_.mass(&logits[first], end - first, from, largest_, mass.halvings_over(1)));
    };
    for (int block = 0; block < std::ssize(tops_); ++block) {
      if (!(tops_[block] >= least)) continue;
      const int cut = std::clamp(first_below, first_of(block), end_of(block));
      add(first_of(block), cut, least);
      if (cut < end_of(block) && tops_[block] > least)
        add(cut, end_of(block), std::nextafter(least, INFINITY));
    }
    return sum;
  }

  std::span<const float> logits;

 private:
  static constexpr int block_tokens = 256;

  static int first_of(int block) { return block * block_tokens; }
  [[nodiscard]] int end_of(int block) const {
    return std::min(first_of(block + 1), static_cast<int>(logits.size()));
  }
  static float least_of(ranked_token::bits floor) {
    return ranked_token::value_of(std::max(floor, ranked_token::least_with(-INFINITY)));
  }

  const routines& math_;
  std::vector<float> tops_;
  float largest_;
};

}  // namespace stagecraft::cpu_kernels
