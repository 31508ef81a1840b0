#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/byte_alphabet.hpp"
#include "stagecraft/text/pipeline/metaspace.hpp"
#include "stagecraft/text/pipeline/regex.hpp"
#include "stagecraft/text/pipeline/settings.hpp"

namespace stagecraft::detail::tokenizing {

/// Cuts text into the words that no token may cross, and spells them as the vocabulary does.
class pre_tokenizer {
 public:
  using word_callback = std::function<void(std::string_view)>;

  [[gnu::cold]] explicit pre_tokenizer(const json* settings) {
    for (const json* options : steps_of(settings, "pretokenizers"))
      add(string_at(*options, "type"), *options);
  }

  /// Of a "ByteLevel" step.
  void set_prefix_space(bool enabled) {
    for (step& each : steps_) {
      if (each.does == action::prefix_space || each.does == action::nothing)
        each.does = enabled ? action::prefix_space : action::nothing;
    }
  }

  /// Calls `on_word` with each word of valid `text`, in order. None is empty. `at_start` says that no text
  /// or token came before.
  void split(std::string_view text, bool at_start, regex::scratch& memory,
             const word_callback& on_word) const {
    run(0, text, at_start, memory, on_word);
  }

 private:
  enum class action : std::uint8_t {
    nothing,
    prefix_space,
    spell_bytes,
    mark_spaces,
    // The rest cut the text, and say what becomes of the pattern's matches.
    isolate,
    remove,
    join_runs,
    join_previous,
    join_next
  };

  struct step {
    action does = action::nothing;
    std::optional<regex> pattern;
    bool inverted = false;  // The gaps count as the matches.
    metaspace spaces;
  };

  step& add(action does) {
    steps_.emplace_back().does = does;
    return steps_.back();
  }

  [[gnu::cold]] void add(const std::string& type, const json& options) {
    if (type == "Split") {
      step& cut = add(behavior(string_at(options, "behavior")));
      cut.pattern = regex::from_settings(options);
      cut.inverted = flag_or(options, "invert", false);
    } else if (type == "Digits") {
      add(action::isolate).pattern =
          regex::from_pattern(flag_or(options, "individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "Punctuation") {
      const std::string_view name = string_or_empty(options, "behavior");
      add(name.empty() ? action::isolate : behavior(name)).pattern =
          regex::from_pattern(R"([\p{P}$+<=>^`|~])");
    } else if (type == "Metaspace") {
      const std::string mark = (add(action::mark_spaces).spaces = metaspace(options)).mark;
      if (flag_or(options, "split", true)) add(action::join_next).pattern = regex::from_literal(mark);
    } else {
      require(type == "ByteLevel", "the pre-tokenizer \"{}\" is not supported", type);
      add(flag_or(options, "add_prefix_space", true) ? action::prefix_space : action::nothing);
      if (flag_or(options, "use_regex", true)) {
        add(action::isolate).pattern =
            regex::from_pattern(R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
      }
      add(action::spell_bytes);
    }
  }

  static action behavior(std::string_view name) {
    if (name == "Isolated") return action::isolate;
    if (name == "Removed") return action::remove;
    if (name == "Contiguous") return action::join_runs;
    if (name == "MergedWithPrevious") return action::join_previous;
    require(name == "MergedWithNext", "the behavior \"{}\" is not supported", name);
    return action::join_next;
  }

  /// Whether two neighbours, each a match or a gap, stay in one word.
  static bool joins(action does, bool left_matches, bool right_matches) {
    if (left_matches == right_matches) return does == action::join_runs;
    return does == (left_matches ? action::join_next : action::join_previous);
  }

  void run(std::size_t index, std::string_view text, bool at_start, regex::scratch& memory,
           const word_callback& on_word) const {
    std::string rewritten;
    for (; index < steps_.size() && !text.empty(); ++index) {
      const step& current = steps_[index];
      if (current.pattern) return cut(index, text, at_start, memory, on_word);
      if (current.does == action::spell_bytes) text = rewritten = spelling_of(text);
      if (current.does == action::mark_spaces) text = rewritten = current.spaces.apply(text, at_start);
      if (current.does == action::prefix_space && !text.starts_with(' '))
        text = rewritten = std::string(" ").append(text);
    }
    if (!text.empty()) on_word(text);
  }

  void cut(std::size_t index, std::string_view text, bool at_start, regex::scratch& memory,
           const word_callback& on_word) const {
    const step& current = steps_[index];
    std::size_t begin = 0;  // The word so far is [begin, end).
    std::size_t end = 0;
    bool ends_in_match = false;
    const auto finish_word = [&] {
      if (current.does != action::remove || !ends_in_match)
        run(index + 1, text.substr(begin, end - begin), at_start && begin == 0, memory, on_word);
      begin = end;
    };
    const auto extend = [&](std::size_t to, bool is_match) {
      if (begin != end && !joins(current.does, ends_in_match, is_match)) finish_word();
      end = to;
      ends_in_match = is_match;
    };
    for (regex::match found; current.pattern->next(text, found, memory);) {
      if (found.begin != end) extend(found.begin, current.inverted);
      extend(found.end, !current.inverted);
    }
    if (end != text.size()) extend(text.size(), current.inverted);
    finish_word();
  }

  std::vector<step> steps_;
};

}  // namespace stagecraft::detail::tokenizing
