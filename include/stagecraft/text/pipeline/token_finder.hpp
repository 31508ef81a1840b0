#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/text/pipeline/vocabulary.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

/// A token that is found in the text before the model sees it.
struct added_token {
  std::string content;
  token_id id = no_token;
  bool special = false;      ///< A control token, which decoding may skip.
  bool normalized = false;   ///< Looked for after normalisation.
  bool single_word = false;  ///< Not inside a word.
  bool lstrip = false;       ///< Takes in the white space before it.
  bool rstrip = false;       ///< Takes in the white space after it.
};

/// Finds added tokens in text: the leftmost first, and the longest of those that start together.
class token_finder {
 public:
  using filter = std::function<bool(const added_token&, std::string_view)>;

  token_finder() = default;

  [[gnu::cold]] explicit token_finder(std::vector<added_token> tokens) : tokens_(std::move(tokens)) {
    for (const added_token& token : tokens_) {
      sorted_.push_back(sorted_.size());
      can_start_[static_cast<unsigned char>(token.content.front())] = true;
    }
    std::sort(sorted_.begin(), sorted_.end(),
              [&](std::size_t a, std::size_t b) { return tokens_[a].content < tokens_[b].content; });
  }

  /// Goes through valid `text` in order, appending tokens to `ids` and passing the rest to `on_text`. A match
  /// stays text if there is an `accept(token, spelling)` and it is false. Parts and spellings view `text`.
  void split(std::string_view text, const filter& accept,
             const std::function<void(std::string_view)>& on_text, std::vector<token_id>& ids) const {
    if (tokens_.empty()) return on_text(text);
    std::size_t done = 0;
    for (std::size_t at = 0; at < text.size();) {
      const added_token* token =
          can_start_[static_cast<unsigned char>(text[at])] ? longest_prefix(text.substr(at)) : nullptr;
      if (token == nullptr) {
        ++at;
        continue;
      }
      const std::size_t begin = at;
      at += token->content.size();
      if (accept && !accept(*token, text.substr(begin, at - begin))) continue;
      if (token->single_word && touches_word(text.substr(0, begin), text.substr(at))) continue;

      std::string_view gap = done < begin ? text.substr(done, begin - done) : "";
      if (token->lstrip) gap = utf8::trim_back(gap, utf8::is_space);
      if (!gap.empty()) on_text(gap);
      ids.push_back(token->id);
      done = token->rstrip
                 ? text.size() - utf8::trim_front(text.substr(std::max(at, done)), utf8::is_space).size()
                 : at;
    }
    if (done < text.size()) on_text(text.substr(done));
  }

 private:
  const added_token* longest_prefix(std::string_view text) const {
    const added_token* longest = nullptr;
    auto low = sorted_.begin();
    auto high = sorted_.end();
    // [low, high) holds the tokens that are longer than `size` and agree with the text that far.
    for (std::size_t size = 0; size < text.size() && low != high; ++size) {
      const auto wanted = static_cast<unsigned char>(text[size]);
      const auto byte_of = [&](std::size_t index) {
        return static_cast<unsigned char>(tokens_[index].content[size]);
      };
      low = std::partition_point(low, high, [&](std::size_t index) { return byte_of(index) < wanted; });
      high = std::partition_point(low, high, [&](std::size_t index) { return byte_of(index) == wanted; });
      while (low != high && tokens_[*low].content.size() == size + 1) longest = &tokens_[*low++];
    }
    return longest;
  }

  static bool is_word_character(char32_t code) {
    const auto category = utf8proc_category(static_cast<std::int32_t>(code));
    const bool is_joiner = code == 0x200C || code == 0x200D;
    const bool is_enclosed_letter =
        (code >= 0x24B6 && code <= 0x24E9) || (code >= 0x1F130 && code <= 0x1F149) ||
        (code >= 0x1F150 && code <= 0x1F169) || (code >= 0x1F170 && code <= 0x1F189);
    // The categories from Lu to Nl are the letters, the marks, Nd and Nl.
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || is_joiner || is_enclosed_letter;
  }

  static bool touches_word(std::string_view before, std::string_view after) {
    return (!before.empty() && is_word_character(utf8::last(before).code)) ||
           (!after.empty() && is_word_character(utf8::first(after).code));
  }

  std::vector<added_token> tokens_;
  std::vector<std::size_t> sorted_;  // Places in `tokens_`, by content.
  std::array<bool, 256> can_start_{};
};

}  // namespace stagecraft::detail::tokenizing
