#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/text/grammar/automaton.hpp"
#include "stagecraft/text/grammar/characters.hpp"

namespace stagecraft::detail::grammars {

using token_bits = std::vector<std::uint32_t>;

inline void set_bit(token_bits& bits, token_id token) { bits[token / 32] |= 1U << (token % 32); }

/// Tokens by their bytes, in the order of a depth-first walk.
class token_trie {
 public:
  token_trie() = default;

  /// `tokens` are sorted by their bytes.
  token_trie(const std::vector<token_id>& tokens, const std::vector<std::string>& bytes) {
    std::vector<std::size_t> path;
    std::string_view previous;
    const auto leave_to = [&](std::size_t depth) {
      for (; path.size() > depth; path.pop_back()) nodes_[path.back()].end = static_cast<int>(nodes_.size());
    };
    for (const token_id token : tokens) {
      const std::string_view own = bytes[token];
      const std::size_t shared = std::ranges::mismatch(own, previous).in1 - own.begin();
      // A second token of the same bytes gets a last node of its own.
      leave_to(std::min(shared, own.size() - 1));
      while (path.size() < own.size()) {
        nodes_.push_back(
            {no_token, 0, static_cast<int>(path.size()), static_cast<unsigned char>(own[path.size()])});
        path.push_back(nodes_.size() - 1);
      }
      nodes_.back().token = token;
      longest_ = std::max(longest_, own.size());
      previous = own;
    }
    leave_to(0);
  }

  [[nodiscard]] int longest() const { return static_cast<int>(longest_); }

  /// Calls `found(token, state)` for each token that leaves the automaton alive.
  void walk(automaton& machine, state_id from, const auto& found) const {
    std::vector<state_id> states(longest_ + 1, from);
    for (std::size_t i = 0; i < nodes_.size();) {
      const node& at = nodes_[i];
      const state_id next = states[at.depth + 1] = machine.step(states[at.depth], at.byte);
      if (next != automaton::dead && at.token != no_token) found(at.token, next);
      i = next == automaton::dead ? at.end : i + 1;
    }
  }

 private:
  struct node {
    token_id token;
    int end;  ///< The first node that is not below it.
    int depth;
    unsigned char byte;
  };

  std::vector<node> nodes_;
  std::size_t longest_ = 0;
};

/// A vocabulary, arranged for making masks. Most tokens are *plain*: a few whole characters, none of which
/// JSON escapes. Inside a string those are all allowed, so only the others need a walk.
struct token_index {
  static constexpr int longest_plain = 16;

  /// A token without bytes is never allowed, unless it is an end token.
  token_index(std::vector<std::string> spellings, std::vector<token_id> ends)
      : bytes(std::move(spellings)),
        end_tokens(std::move(ends)),
        plain_up_to(longest_plain + 1, token_bits(ceil_div(static_cast<int>(bytes.size()), 32))) {
    std::erase_if(end_tokens, [&](token_id token) { return token >= std::ssize(bytes); });
    for (const token_id token : end_tokens) bytes[token].clear();
    std::vector<token_id> sorted;
    for (token_id token = 0; token < std::ssize(bytes); ++token) {
      if (!bytes[token].empty()) sorted.push_back(token);
    }
    std::ranges::sort(sorted, [&](token_id a, token_id b) { return bytes[a] < bytes[b]; });
    all = token_trie(sorted, bytes);
    std::vector<token_id> rest;
    for (const token_id token : sorted) {
      const int length = plain_length(bytes[token]);
      if (length > longest_plain) rest.push_back(token);
      for (int most = length; most <= longest_plain; ++most) set_bit(plain_up_to[most], token);
    }
    others = token_trie(rest, bytes);
  }

  std::vector<std::string> bytes;
  std::vector<token_id> end_tokens;
  std::vector<token_bits> plain_up_to;  ///< By the most characters.
  token_trie all;
  token_trie others;

 private:
  static int plain_length(std::string_view text) {
    int length = 0;
    for (; !text.empty(); ++length) {
      const utf8::character next = utf8::first(text);
      if (next.state != utf8::status::whole || needs_escape(next.code)) return unbounded;
      text.remove_prefix(next.size);
    }
    return length;
  }
};

}  // namespace stagecraft::detail::grammars
