#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "stagecraft/text/grammar/token_index.hpp"

namespace stagecraft::detail::grammars {

struct token_mask {
  static constexpr std::size_t most_successors = 16;

  token_bits allowed;
  std::vector<state_id> successors;  ///< Some of the states that its tokens lead to.
};

/// An automaton with the masks of its states, for one thread at a time.
class mask_cache {
 public:
  static constexpr std::size_t max_mask_bytes = std::size_t{32} << 20U;

  mask_cache(std::shared_ptr<const token_index> tokens, std::shared_ptr<const grammar> rules, rule_id root)
      : machine(std::move(rules), root), tokens_(std::move(tokens)) {}

  automaton machine;

  bool has_mask(state_id state) { return masks_.contains(representative(state)); }

  std::shared_ptr<const token_mask> mask(state_id state) {
    state = representative(state);
    if (const auto known = masks_.find(state); known != masks_.end()) return known->second;
    if (masks_.size() * tokens_->bytes.size() / 8 > max_mask_bytes) masks_.clear();
    auto made = std::make_shared<const token_mask>(make(state));
    return masks_[state] = std::move(made);
  }

  state_id after(state_id state, token_id token) {
    machine.renew_effort();
    return tokens_->bytes[token].empty() ? automaton::dead : machine.step(state, tokens_->bytes[token]);
  }

 private:
  /// States that no token tells apart share one, and so its mask.
  state_id representative(state_id state) {
    machine.renew_effort();
    if (const auto known = representatives_.find(state); known != representatives_.end())
      return known->second;
    const state_id found = machine.copy(machine, state, tokens_->all.longest());
    return representatives_[state] = found;
  }

  token_mask make(state_id state) {
    token_mask made;
    auto note = [&, last = state](state_id next) mutable {
      if (std::exchange(last, next) != next && made.successors.size() < token_mask::most_successors &&
          std::ranges::count(made.successors, next) == 0)
        made.successors.push_back(next);
    };
    int length = 0;
    std::optional<state_id> next = after_plain(state);
    for (; next && *next != automaton::dead && ++length < token_index::longest_plain;
         next = after_plain(*next))
      note(*next);
    made.allowed = tokens_->plain_up_to[next ? length : 0];
    (next ? tokens_->others : tokens_->all).walk(machine, state, [&](token_id token, state_id to) {
      set_bit(made.allowed, token);
      note(to);
    });
    for (const token_id token : tokens_->end_tokens) {
      if (machine.accepts(state)) set_bit(made.allowed, token);
    }
    return made;
  }

  /// The state that every plain character leads to, if they all lead to one.
  std::optional<state_id> after_plain(state_id state) {
    if (const auto known = plain_steps_.find(state); known != plain_steps_.end()) return known->second;
    std::optional<state_id> common = machine.step(state, "a");
    for (int lead = 0; lead <= 0xF4 && common; ++lead) {
      if (needs_escape(lead) || (lead >= 0x80 && lead < 0xC2)) continue;
      const std::optional<state_id> next = after_character(state, static_cast<char>(lead));
      if (next != common) common.reset();
    }
    return plain_steps_[state] = common;
  }

  /// The same for the characters that start with one byte.
  std::optional<state_id> after_character(state_id state, char lead) {
    std::string bytes(1, lead);
    state = machine.step(state, bytes);
    while (utf8::first(bytes).state == utf8::status::cut) {
      std::optional<state_id> common;
      char valid = 0;
      bytes.push_back(0);
      for (int byte = 0x80; byte < 0xC0; ++byte) {
        bytes.back() = static_cast<char>(byte);
        if (bytes.size() == 2 && utf8::first(bytes).state == utf8::status::invalid) continue;
        const state_id next = machine.step(state, static_cast<unsigned char>(byte));
        if (common.value_or(next) != next) return std::nullopt;
        common = next;
        valid = bytes.back();
      }
      bytes.back() = valid;
      state = *common;
    }
    return state;
  }

  std::shared_ptr<const token_index> tokens_;
  std::unordered_map<state_id, state_id> representatives_;
  std::unordered_map<state_id, std::shared_ptr<const token_mask>> masks_;
  std::unordered_map<state_id, std::optional<state_id>> plain_steps_;
};

}  // namespace stagecraft::detail::grammars
