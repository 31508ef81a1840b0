#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/string_list.hpp"
#include "stagecraft/text/pipeline/vocabulary.hpp"

namespace stagecraft::detail::tokenizing {

/// The merges of byte-pair encoding, whatever its first symbols are.
class merge_table {
 public:
  /// Memory that `apply` reuses from word to word.
  struct scratch {
    struct link {
      std::uint32_t previous, next;
      std::uint32_t rank;  ///< Of the merge with the next symbol.
    };
    std::vector<link> links;
    std::vector<std::uint64_t> candidates;  ///< A heap of rank and position, in that order.
  };

  /// `halves` holds the left and right spelling of each merge. A repeated merge takes its last rank.
  merge_table(const string_list& halves, const vocabulary& tokens)
      : slots_(std::bit_ceil(halves.size() + 1)) {
    for (std::size_t half = 0; half < halves.size(); half += 2) {
      const auto rank = static_cast<std::uint32_t>(half / 2);
      const auto id_of = [&](std::string_view spelling) {
        const token_id id = tokens.find(spelling);
        require(id != no_token, R"(merge {} needs "{}", which is not in "vocab")", rank, spelling);
        return id;
      };
      const token_id left = id_of(halves[half]);
      const token_id right = id_of(halves[half + 1]);
      slots_[slot_of(left, right)] = {.left = left, .right = right, .rank = rank};
      // Training numbers the results in order, which saves most lookups.
      const std::string_view result = halves.joined(half, half + 1);
      const token_id guess = results_.empty() ? 0 : results_.back() + 1;
      results_.push_back(tokens.spelling(guess) == result && !result.empty() ? guess : id_of(result));
    }
  }

  /// Merges neighbours in place, lowest rank first and leftmost on a tie, in O(n log n). Returns how many
  /// symbols are left at the front.
  std::size_t apply(std::span<token_id> symbols, scratch& memory) const {
    if (symbols.size() < 2) return symbols.size();
    require(symbols.size() < none, "cannot tokenize a word of {} bytes", symbols.size());
    const auto size = static_cast<std::uint32_t>(symbols.size());
    auto& links = memory.links;
    auto& candidates = memory.candidates;
    const auto offer = [&](std::uint32_t at) {
      const std::uint32_t next = links[at].next;
      links[at].rank = next == size ? none : slots_[slot_of(symbols[at], symbols[next])].rank;
      if (links[at].rank == none) return;
      candidates.push_back(std::uint64_t{links[at].rank} << 32U | at);
      std::push_heap(candidates.begin(), candidates.end(), std::greater<>());
    };

    links.resize(size);
    for (std::uint32_t at = 0; at < size; ++at) {
      links[at] = {.previous = at - 1, .next = at + 1, .rank = none};
      offer(at);
    }
    while (!candidates.empty()) {
      std::pop_heap(candidates.begin(), candidates.end(), std::greater<>());
      const auto rank = static_cast<std::uint32_t>(candidates.back() >> 32U);
      const auto at = static_cast<std::uint32_t>(candidates.back());
      candidates.pop_back();
      if (links[at].rank != rank) continue;  // One of the pair has merged since it was offered.

      auto& absorbed = links[links[at].next];
      absorbed.rank = none;
      symbols[at] = results_[rank];
      links[at].next = absorbed.next;
      if (absorbed.next != size) links[absorbed.next].previous = at;
      if (at != 0) offer(links[at].previous);
      offer(at);
    }

    std::size_t count = 0;
    for (std::uint32_t at = 0; at != size; at = links[at].next) symbols[count++] = symbols[at];
    return count;
  }

 private:
  static constexpr std::uint32_t none = UINT32_MAX;

  struct slot {
    token_id left = no_token;
    token_id right = no_token;
    std::uint32_t rank = none;
  };

  std::size_t slot_of(token_id left, token_id right) const {
    const std::uint64_t pair = static_cast<std::uint64_t>(left) << 24U | static_cast<std::uint64_t>(right);
    const std::size_t mask = slots_.size() - 1;
    std::size_t at = (pair * 0x9E3779B97F4A7C15U >> 38U) & mask;  // Fibonacci hashing.
    while (slots_[at].rank != none && (slots_[at].left != left || slots_[at].right != right))
      at = (at + 1) & mask;
    return at;
  }

  std::vector<slot> slots_;        // Open addressing, at most half full.
  std::vector<token_id> results_;  // By rank.
};

}  // namespace stagecraft::detail::tokenizing
