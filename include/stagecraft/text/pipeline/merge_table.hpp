#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/string_list.hpp"
#include "stagecraft/text/pipeline/vocabulary.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

inline constexpr std::uint32_t no_rank = UINT32_MAX;

/// The merges of byte-pair encoding. Those of lower rank are made first.
class merge_table {
 public:
  struct merge {
    token_id left = no_token;
    token_id right = no_token;
    std::uint32_t rank = no_rank;
    token_id result = no_token;
  };

  /// `halves` holds the left and right spelling of each merge. A repeated merge takes its last rank.
  static merge_table from_pairs(const string_list& halves, const vocabulary& tokens) {
    merge_table table(halves.size() / 2);
    token_id result = no_token;
    for (std::size_t half = 0; half < halves.size(); half += 2) {
      const auto rank = static_cast<std::uint32_t>(half / 2);
      const auto id_of = [&](std::string_view spelling) {
        const token_id id = tokens.find(spelling);
        require(id != no_token, R"(merge {} needs "{}", which is not in "vocab")", rank, spelling);
        return id;
      };
      const token_id left = id_of(halves[half]);
      const token_id right = id_of(halves[half + 1]);
      // Training numbers the results in order, which saves most lookups.
      const std::string_view joined = halves.joined(half, half + 1);
      result = tokens.spelling(result + 1) == joined && !joined.empty() ? result + 1 : id_of(joined);
      table.add({left, right, rank, result});
    }
    return table;
  }

  /// As in SentencePiece: any two tokens merge if they spell a third, at that token's rank. `ranks` is by id,
  /// and `no_rank` keeps a token out of all merges.
  static merge_table from_pieces(std::span<const std::uint32_t> ranks, const vocabulary& tokens) {
    const auto mergeable = [&](std::string_view spelling) {
      const token_id id = tokens.find(spelling);
      return id != no_token && ranks[id] != no_rank ? id : no_token;
    };
    std::vector<merge> merges;
    for (token_id id = 0; id < std::ssize(ranks); ++id) {
      const std::string_view piece = ranks[id] == no_rank ? "" : tokens.spelling(id);
      for (std::size_t cut = 1; cut < piece.size(); ++cut) {
        const token_id left = utf8::is_continuation(piece[cut]) ? no_token : mergeable(piece.substr(0, cut));
        const token_id right = left == no_token ? no_token : mergeable(piece.substr(cut));
        if (right != no_token) merges.push_back({left, right, ranks[id], id});
      }
    }
    merge_table table(merges.size());
    for (const merge& each : merges) table.add(each);
    return table;
  }

  /// Its rank is `no_rank` if the two do not merge.
  const merge& find(token_id left, token_id right) const { return slots_[slot_of(left, right)]; }

 private:
  explicit merge_table(std::size_t count) : slots_(std::bit_ceil(2 * count + 1)) {}

  std::size_t slot_of(token_id left, token_id right) const {
    const std::uint64_t pair = static_cast<std::uint64_t>(left) << 24U | static_cast<std::uint64_t>(right);
    const std::size_t mask = slots_.size() - 1;
    std::size_t at = (pair * 0x9E3779B97F4A7C15U >> 36U) & mask;  // Fibonacci hashing.
    while (slots_[at].rank != no_rank && (slots_[at].left != left || slots_[at].right != right))
      at = (at + 1) & mask;
    return at;
  }

  void add(const merge& entry) { slots_[slot_of(entry.left, entry.right)] = entry; }

  std::vector<merge> slots_;  // Open addressing, at most half full.
};

}  // namespace stagecraft::detail::tokenizing
