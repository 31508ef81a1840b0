#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/merge_table.hpp"

namespace stagecraft::detail::tokenizing {

/// Merges a word's symbols, lowest rank first and leftmost on a tie. It keeps its memory from word to word.
class merger {
 public:
  std::vector<token_id> symbols;  ///< The word, for the caller to fill.

  /// Appends the word's tokens to `ids`.
  ///
  /// A long word is merged a window at a time, which keeps the time linear. A row of tokens is the right one
  /// exactly if each two neighbours would also come out of their own symbols alone. So a window that starts
  /// at an earlier token, and gives that token again, may replace all that follows it.
  void append(std::vector<token_id>& ids, const merge_table& merges) {
    require(symbols.size() < UINT32_MAX, "cannot tokenize a word of {} characters", symbols.size());
    const std::size_t first = ids.size();
    starts_.clear();
    std::size_t redone = first_overlap;
    for (std::size_t done = 0; done < symbols.size();) {
      const std::size_t kept = starts_.size() - std::min(starts_.size(), redone);
      const std::size_t begin = kept == 0 ? 0 : starts_[kept];
      const std::size_t end = std::min(symbols.size(), done + std::max(window, done - begin));
      merge(begin, static_cast<std::uint32_t>(end - begin), merges);
      if (kept != 0 && begin + links_[0].next != starts_[kept + 1]) {
        redone *= 2;
        continue;
      }
      ids.resize(first + kept);
      starts_.resize(kept);
      for (std::uint32_t at = 0; begin + at != end; at = links_[at].next) {
        ids.push_back(links_[at].symbol);
        starts_.push_back(static_cast<std::uint32_t>(begin + at));
      }
      done = end;
      redone = first_overlap;
    }
  }

 private:
  static constexpr std::size_t window = 64;        // In symbols.
  static constexpr std::size_t first_overlap = 2;  // In tokens.

  struct link {
    token_id symbol;
    std::uint32_t previous, next;
    std::uint32_t rank;  // Of the merge with the next symbol.
    token_id result;
  };

  void offer(std::uint32_t at, std::uint32_t size, const merge_table& merges) {
    link& left = links_[at];
    left.rank = no_rank;
    if (left.next == size) return;
    const merge_table::merge& found = merges.find(left.symbol, links_[left.next].symbol);
    if (found.rank == no_rank) return;
    left.rank = found.rank;
    left.result = found.result;
    candidates_.push_back(std::uint64_t{found.rank} << 32U | at);
    std::push_heap(candidates_.begin(), candidates_.end(), std::greater<>());
  }

  /// Leaves the tokens of `size` symbols from `begin` on as the list that starts at `links_[0]`.
  void merge(std::size_t begin, std::uint32_t size, const merge_table& merges) {
    if (links_.size() < size) links_.resize(size);
    for (std::uint32_t at = 0; at < size; ++at)
      links_[at] = {symbols[begin + at], at - 1, at + 1, no_rank, 0};
    for (std::uint32_t at = 0; at < size; ++at) offer(at, size, merges);
    while (!candidates_.empty()) {
      std::pop_heap(candidates_.begin(), candidates_.end(), std::greater<>());
      const auto rank = static_cast<std::uint32_t>(candidates_.back() >> 32U);
      const auto at = static_cast<std::uint32_t>(candidates_.back());
      candidates_.pop_back();
      link& left = links_[at];
      if (left.rank != rank) continue;  // One of the pair has merged since it was offered.

      link& absorbed = links_[left.next];
      absorbed.rank = no_rank;
      left.symbol = left.result;
      left.next = absorbed.next;
      if (absorbed.next != size) links_[absorbed.next].previous = at;
      if (at != 0) offer(left.previous, size, merges);
      offer(at, size, merges);
    }
  }

  std::vector<link> links_;
  std::vector<std::uint64_t> candidates_;  // A heap of rank and position, in that order.
  std::vector<std::uint32_t> starts_;      // Of each token so far, in `symbols`.
};

}  // namespace stagecraft::detail::tokenizing
