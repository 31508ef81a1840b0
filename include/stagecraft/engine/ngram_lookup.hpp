#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "stagecraft/core/require.hpp"
#include "stagecraft/engine/drafter.hpp"

namespace stagecraft {

/// Guesses that a text goes on as it did where its last tokens came before. It takes the longest such match,
/// and of equals the latest. A short match is often chance, so it gives only as many guesses as it has
/// tokens.
class ngram_drafter final : public drafter {
 public:
  ngram_drafter(int shortest, int longest) : shortest_(shortest), longest_(longest) {
    require_between("the longest n-gram", longest, 1, 256);
    require_between("the shortest n-gram", shortest, 1, longest);
  }

  void propose(std::span<draft> drafts) override {
    for (draft& one : drafts) {
      const match found = best_match(one.tokens);
      if (found.length < shortest_) continue;
      const std::span<const token_id> after = one.tokens.subspan(found.end);
      const int count = found.length < longest_ ? std::min(one.most, found.length) : one.most;
      for (int i = 0; i < count; ++i) one.guesses.push_back(after[i % after.size()]);
    }
  }

 private:
  struct match {
    int end = 0;
    int length = 0;
  };

  [[nodiscard]] match best_match(std::span<const token_id> tokens) const {
    const auto size = static_cast<int>(tokens.size());
    match best;
    for (int end = size - 1; end > 0 && best.length < longest_; --end) {
      int length = 0;
      while (length < std::min(end, longest_) && tokens[end - 1 - length] == tokens[size - 1 - length])
        ++length;
      if (length > best.length) best = {end, length};
    }
    return best;
  }

  int shortest_;
  int longest_;
};

/// For `speculation_options::drafts`. A match of `longest` tokens gives as many guesses as are wanted.
inline drafter_maker ngram_lookup(int shortest = 2, int longest = 8) {
  return [=](const model_info& /*target*/, const token_speller& /*spell*/) {
    return std::make_unique<ngram_drafter>(shortest, longest);
  };
}

}  // namespace stagecraft
