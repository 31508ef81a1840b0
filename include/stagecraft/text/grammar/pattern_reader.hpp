#pragma once

#include <charconv>
#include <cstddef>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/text/grammar/characters.hpp"

namespace stagecraft::detail::grammars {

/// Turns a regular expression, in the dialect of JSON Schema, into a rule for the texts that it matches
/// whole.
class pattern_reader {
 public:
  static constexpr std::size_t max_bytes = 1 << 14;
  static constexpr int max_count = 100000;

  using speller = rule_id (*)(grammar&, const character_set&);

  static rule_id read(grammar& rules, std::string_view pattern, speller spell = spell_utf8) {
    require(pattern.size() <= max_bytes, "the pattern has {} bytes; the limit is {}", pattern.size(),
            max_bytes);
    utf8::require_valid(pattern, "the pattern");
    pattern_reader reader(rules, pattern, spell);
    const rule_id whole = reader.alternatives(0);
    reader.expect(reader.rest_.empty(), "an unmatched )");
    return whole;
  }

 private:
  pattern_reader(grammar& rules, std::string_view pattern, speller spell)
      : rules_(rules), spell_(spell), size_(pattern.size()), rest_(pattern) {}

  void expect(bool condition, std::string_view otherwise) const {
    require(condition, "the pattern has {} near byte {}", otherwise, size_ - rest_.size());
  }

  bool skip(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  [[nodiscard]] bool is_at(std::string_view characters) const {
    return !rest_.empty() && characters.find(rest_[0]) != std::string_view::npos;
  }

  char32_t next() {
    expect(!rest_.empty(), "an unfinished class or escape");
    const utf8::character read = utf8::first(rest_);
    rest_.remove_prefix(read.size);
    return read.code;
  }

  rule_id alternatives(int depth) {
    require(depth <= max_nesting, "the pattern nests deeper than the limit of {} groups", max_nesting);
    std::vector<rule_id> arms;
    do {
      if (depth == 0) skip("^");
      std::vector<rule_id> parts;
      while (!rest_.empty() && !is_at("|)")) {
        if (depth == 0 && (rest_ == "$" || rest_.starts_with("$|"))) {
          skip("$");
        } else {
          parts.push_back(repeated(atom(depth)));
        }
      }
      arms.push_back(rules_.sequence(std::move(parts)));
    } while (skip("|"));
    return rules_.choice(std::move(arms));
  }

  rule_id repeated(rule_id part) {
    if (!is_at("*+?{")) return part;
    const char32_t sign = next();
    int least = sign == '+' ? 1 : 0;
    int most = sign == '?' ? 1 : unbounded;
    if (sign == '{') {
      most = least = count();
      if (skip(",")) most = is_at("}") ? unbounded : count();
      expect(skip("}") && least <= most, "a malformed count");
    }
    skip("?");  // A lazy repeat matches the same whole texts.
    return rules_.repeat(part, least, most);
  }

  int count() {
    unsigned value = 0;
    const auto [end, problem] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    expect(end != rest_.data(), "a malformed count");
    expect(problem == std::errc() && value <= max_count, fmt::format("a count above {}", max_count));
    rest_.remove_prefix(end - rest_.data());
    return static_cast<int>(value);
  }

  rule_id atom(int depth) {
    expect(!is_at("*+?{"), "a repeat of nothing, or of a repeat,");
    expect(!is_at("^$"), "an anchor that is not at its start or end, which is not supported,");
    if (skip("(")) return group(depth);
    character_set set;
    if (skip(".")) {
      set = complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    } else {
      set = skip("[") ? bracketed() : single();
    }
    const auto [known, is_new] = spelled_.try_emplace(set);
    if (is_new) known->second = spell_(rules_, set);
    return known->second;
  }

  rule_id group(int depth) {
    if (!skip("?:") && skip("?")) {
      expect(!is_at("=!") && !skip("<=") && !skip("<!"), "a lookaround, which is not supported,");
      expect((skip("<") || skip("P<")) && rest_.find('>') != std::string_view::npos,
             "a flag or a kind of group that is not supported");
      rest_.remove_prefix(rest_.find('>') + 1);
    }
    const rule_id inner = alternatives(depth + 1);
    expect(skip(")"), "an unmatched (");
    return inner;
  }

  character_set bracketed() {
    const bool negated = skip("^");
    expect(!is_at("]"), "an empty class");
    character_set set;
    while (!skip("]")) {
      expect(!rest_.starts_with("[:"), "a POSIX class, which is not supported,");
      character_set item = single();
      if (!rest_.starts_with("-]") && skip("-")) {
        const character_set to = single();
        const auto is_one = [](const character_set& end) {
          return end.size() == 1 && end[0].first == end[0].second;
        };
        expect(is_one(item) && is_one(to) && item[0].first <= to[0].first, "a malformed range");
        item[0].second = to[0].first;
      }
      set.insert(set.end(), item.begin(), item.end());
    }
    return negated ? complement(set) : set;
  }

  /// A character or an escape.
  character_set single() {
    const auto only = [](char32_t code) { return character_set{{code, code}}; };
    if (!skip("\\")) return only(next());
    const char32_t code = next();
    const char32_t lower = code | 0x20U;
    if (lower == 'd' || lower == 'w' || lower == 's')
      return code == lower ? named(lower) : complement(named(lower));
    if (code == 'x' || code == 'u') return only(hexadecimal(code == 'x' ? 2 : 4));
    if (const std::size_t at = std::u32string_view(U"tnvfr").find(code); at != std::u32string_view::npos)
      return only(static_cast<char32_t>('\t' + at));
    expect((lower < 'a' || lower > 'z') && (code < '0' || code > '9'),
           fmt::format("the escape \\{}, which is not supported,", static_cast<char>(code)));
    return only(code);
  }

  static character_set named(char32_t letter) {
    if (letter == 'd') return {{'0', '9'}};
    if (letter == 'w') return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const character_set spaces = [] {
      character_set found;
      for (char32_t code = 0; code <= 0x3000; ++code) {
        if (utf8::is_space(code)) found.emplace_back(code, code);
      }
      return complement(complement(found));
    }();
    return spaces;
  }

  char32_t hexadecimal(std::size_t digits) {
    unsigned code = 0;
    const std::string_view text = rest_.substr(0, digits);
    const char* end = std::from_chars(text.data(), text.data() + text.size(), code, 16).ptr;
    expect(text.size() == digits && end == text.data() + digits, "a malformed escape");
    rest_.remove_prefix(digits);
    return code;
  }

  grammar& rules_;
  speller spell_;
  std::size_t size_;
  std::string_view rest_;
  std::map<character_set, rule_id> spelled_;
};

}  // namespace stagecraft::detail::grammars
