#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/string_list.hpp"

namespace stagecraft::detail::tokenizing {

inline constexpr token_id no_token = -1;

/// Bounds the tables that a file can make us allocate.
inline constexpr std::uint64_t max_token_id = (1U << 24U) - 1;

/// A model's tokens as `tokenizer.json` spells them, looked up either way. Ids may have gaps.
class vocabulary {
 public:
  /// `ids[i]`, in [0, max_token_id], belongs to `spellings[i]`.
  vocabulary(string_list spellings, std::span<const token_id> ids)
      : spellings_(std::move(spellings)), slots_(std::bit_ceil(ids.size() + ids.size() / 2 + 1)) {
    for (std::size_t entry = 0; entry < ids.size(); ++entry) {
      const auto id = static_cast<std::size_t>(ids[entry]);
      if (id >= entries_.size()) entries_.resize(id + 1, no_entry);
      require(entries_[id] == no_entry, "\"vocab\" gives the id {} twice", id);
      entries_[id] = static_cast<std::uint32_t>(entry);
      const std::uint32_t hash = hash_of(spellings_[entry]);
      slot& place = slots_[slot_of(spellings_[entry], hash)];
      require(place.id == no_token, R"("vocab" lists "{}" twice)", spellings_[entry]);
      place = {.id = ids[entry], .hash = hash};
    }
  }

  /// One more than the largest id.
  std::size_t size() const { return entries_.size(); }

  /// `no_token` when there is none.
  token_id find(std::string_view spelling) const { return slots_[slot_of(spelling, hash_of(spelling))].id; }

  /// Empty for an id that has no token.
  std::string_view spelling(token_id id) const {
    const auto index = static_cast<std::size_t>(id);
    return index < entries_.size() && entries_[index] != no_entry ? spellings_[entries_[index]] : "";
  }

 private:
  static constexpr std::uint32_t no_entry = UINT32_MAX;

  struct slot {
    token_id id = no_token;
    std::uint32_t hash = 0;
  };

  static std::uint32_t hash_of(std::string_view text) {
    return static_cast<std::uint32_t>(std::hash<std::string_view>()(text));
  }

  std::size_t slot_of(std::string_view wanted, std::uint32_t hash) const {
    const std::size_t mask = slots_.size() - 1;
    std::size_t at = hash & mask;
    while (slots_[at].id != no_token && (slots_[at].hash != hash || spelling(slots_[at].id) != wanted))
      at = (at + 1) & mask;
    return at;
  }

  string_list spellings_;
  std::vector<std::uint32_t> entries_;  // By id, the place in `spellings_`.
  std::vector<slot> slots_;             // Open addressing: a node per token would dominate the load time.
};

}  // namespace stagecraft::detail::tokenizing
