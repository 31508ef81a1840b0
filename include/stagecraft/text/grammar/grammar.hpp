#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"

namespace stagecraft::detail::grammars {

inline constexpr int max_rules = 1 << 17;
inline constexpr int max_nesting = 64;
inline constexpr int unbounded = std::numeric_limits<int>::max();

using rule_id = int;

struct rule {
  enum class form : std::uint8_t { bytes, sequence, choice, repeat };

  form kind;
  std::vector<rule_id> parts = {};
  int least = 0;  ///< The lowest byte, or the fewest repeats.
  int most = 0;
  int shortest = -1;  ///< The bytes of its shortest text, if it has one.

  [[nodiscard]] bool can_match() const { return shortest >= 0; }
};

/// Rules over bytes, which may refer to one another in cycles.
class grammar {
 public:
  static constexpr rule_id nothing = 0;  ///< Matches no text.
  static constexpr rule_id empty = 1;    ///< Matches the empty text.

  [[nodiscard]] const std::vector<rule>& rules() const { return rules_; }

  rule_id bytes(int least, int most) {
    if (least != most) return least < most ? add({rule::form::bytes, {}, least, most}) : nothing;
    rule_id& known = single_bytes_[least];
    if (known == nothing) known = add({rule::form::bytes, {}, least, most});
    return known;
  }

  rule_id literal(std::string_view text) {
    std::vector<rule_id> parts;
    for (const unsigned char byte : text) parts.push_back(bytes(byte, byte));
    return sequence(std::move(parts));
  }

  rule_id sequence(std::vector<rule_id> parts) { return join(rule::form::sequence, std::move(parts)); }
  rule_id choice(std::vector<rule_id> parts) { return join(rule::form::choice, std::move(parts)); }
  rule_id optional(rule_id part) { return choice({part, empty}); }

  rule_id repeat(rule_id part, int least, int most) {
    return least > most ? nothing : add({rule::form::repeat, {part}, least, most});
  }

  /// A rule that others can use before `define` says what it is.
  rule_id declare() { return add({rule::form::choice}); }
  void define(rule_id declared, rule_id meaning) { rules_[declared].parts = {meaning}; }

  /// Finds each rule's shortest text. A text that keeps to rules that have one can always be completed.
  void finish() {
    std::vector<std::vector<rule_id>> users(rules_.size());
    std::vector<std::ptrdiff_t> missing(rules_.size());
    std::vector<std::int64_t> lengths(rules_.size());
    std::set<std::pair<std::int64_t, rule_id>> found;
    for (rule_id id = 0; id < std::ssize(rules_); ++id) {
      const rule& one = rules_[id];
      for (const rule_id part : one.parts) users[part].push_back(id);
      if (one.kind == rule::form::sequence) missing[id] = std::ssize(one.parts);
      if (one.kind == rule::form::choice || (one.kind == rule::form::repeat && one.least > 0))
        missing[id] = 1;
      if (missing[id] == 0) found.emplace(one.kind == rule::form::bytes ? 1 : 0, id);
    }
    while (!found.empty()) {
      const auto [length, id] = *found.begin();
      found.erase(found.begin());
      rules_[id].shortest = static_cast<int>(length);
      for (const rule_id user : users[id]) {
        if (missing[user] == 0) continue;
        const int times = rules_[user].kind == rule::form::repeat ? rules_[user].least : 1;
        lengths[user] = std::min<std::int64_t>(lengths[user] + (length * times), unbounded);
        if (--missing[user] == 0) found.emplace(lengths[user], user);
      }
    }
  }

 private:
  rule_id join(rule::form kind, std::vector<rule_id> parts) {
    return parts.size() == 1 ? parts[0] : add({kind, std::move(parts)});
  }

  rule_id add(rule added) {
    size_ += std::max<std::size_t>(added.parts.size(), 1);
    require(size_ <= max_rules, "the format is too large: it needs more than {} rules", max_rules);
    rules_.push_back(std::move(added));
    return static_cast<rule_id>(rules_.size() - 1);
  }

  std::vector<rule> rules_{{rule::form::choice}, {rule::form::sequence}};
  std::vector<rule_id> single_bytes_ = std::vector<rule_id>(256, nothing);
  std::size_t size_ = 0;
};

}  // namespace stagecraft::detail::grammars
