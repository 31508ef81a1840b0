#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/text/grammar/grammar.hpp"
#include "stagecraft/text/utf8.hpp"

/// Sets of characters, and the rules that spell them.
namespace stagecraft::detail::grammars {

inline constexpr char32_t last_character = 0x10FFFF;

/// Inclusive ranges, in any order.
using character_set = std::vector<std::pair<char32_t, char32_t>>;

/// Sorted and apart.
inline character_set complement(character_set set) {
  std::ranges::sort(set);
  character_set rest;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) rest.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= last_character) rest.emplace_back(next, last_character);
  return rest;
}

inline character_set without(const character_set& set, character_set removed) {
  for (const auto& range : complement(set)) removed.push_back(range);
  return complement(std::move(removed));
}

/// What a JSON string must escape.
constexpr bool needs_escape(char32_t code) { return code < 0x20 || code == '"' || code == '\\'; }

/// Cuts a range until each byte of its UTF-8 ranges freely between those of its ends.
inline void spell_range(grammar& rules, char32_t first, char32_t last, std::vector<rule_id>& spellings) {
  const auto cut_after = [&](char32_t middle) {
    spell_range(rules, first, middle, spellings);
    spell_range(rules, middle + 1, last, spellings);
  };
  constexpr std::array<char32_t, 3> longest_of_size{0x7F, 0x7FF, 0xFFFF};
  for (const char32_t edge : longest_of_size) {
    if (first <= edge && edge < last) return cut_after(edge);
  }
  for (char32_t low = 0x3F; last > 0x7F && (first | low) != (last | low); low = (low << 6U) | 0x3FU) {
    if ((first & low) != 0) return cut_after(first | low);
    if ((last & low) != low) return cut_after((last & ~low) - 1);
  }
  std::string from;
  std::string to;
  utf8::append(from, first);
  utf8::append(to, last);
  std::vector<rule_id> parts(from.size());
  for (std::size_t i = 0; i < from.size(); ++i)
    parts[i] = rules.bytes(static_cast<unsigned char>(from[i]), static_cast<unsigned char>(to[i]));
  spellings.push_back(rules.sequence(std::move(parts)));
}

inline rule_id spell_utf8(grammar& rules, const character_set& set) {
  std::vector<rule_id> spellings;
  for (const auto& [first, last] : without(set, {{0xD800, 0xDFFF}}))
    spell_range(rules, first, last, spellings);
  return rules.choice(std::move(spellings));
}

/// As a JSON string holds it, escaped only where it must be.
inline rule_id spell_json(grammar& rules, const character_set& set) {
  std::vector<rule_id> escapes;
  character_set escaped;
  for (const auto& [first, last] : complement(complement(set))) {
    for (char32_t code = first; code <= std::min<char32_t>(last, '\\'); ++code) {
      if (!needs_escape(code)) continue;
      const std::string quoted = nlohmann::ordered_json(std::string(1, static_cast<char>(code))).dump();
      escapes.push_back(rules.literal(quoted.substr(2, quoted.size() - 3)));
      escaped.emplace_back(code, code);
    }
  }
  const rule_id plain = spell_utf8(rules, without(set, escaped));
  if (escapes.empty()) return plain;
  return rules.choice({plain, rules.sequence({rules.literal("\\"), rules.choice(std::move(escapes))})});
}

}  // namespace stagecraft::detail::grammars
