#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/regex.hpp"
#include "stagecraft/text/pipeline/settings.hpp"
#include "stagecraft/text/utf8.hpp"

namespace stagecraft::detail::tokenizing {

/// Cuts text into the words that no token may cross. The last step must be "ByteLevel"; its spelling of
/// bytes is left to the model.
class pre_tokenizer {
 public:
  explicit pre_tokenizer(const json* settings) {
    bool is_byte_level = false;
    for_each_step(settings, "pretokenizers", [&](const std::string& type, const json& options) {
      require(!is_byte_level, R"(the pre-tokenizer "{}" after "ByteLevel" is not supported)", type);
      require(steps_.size() < max_steps, "more than {} pre-tokenizers", max_steps);
      is_byte_level = type == "ByteLevel";
      steps_.push_back(read_step(type, options));
    });
    require(is_byte_level, "a tokenizer without the \"ByteLevel\" pre-tokenizer is not supported");
  }

  void set_prefix_space(bool enabled) { steps_.back().adds_prefix_space = enabled; }

  /// Calls `on_word` with each word of valid `text`, in order. None is empty.
  template <class OnWord>
  void split(std::string_view text, regex::scratch& memory, const OnWord& on_word) const {
    run(0, text, memory, on_word);
  }

 private:
  static constexpr std::size_t max_steps = 16;  // Each is a level of recursion.

  struct step {
    std::optional<regex> pattern = {};
    bool keeps_matches = true;
    bool keeps_gaps = true;
    bool adds_prefix_space = false;
  };

  static step read_step(const std::string& type, const json& settings) {
    if (type == "Split") return read_split(settings);
    if (type == "Digits") {
      return {.pattern = regex::from_pattern(flag_or(settings, "individual_digits", false) ? R"(\p{N})"
                                                                                           : R"(\p{N}+)")};
    }
    require(type == "ByteLevel", "the pre-tokenizer \"{}\" is not supported", type);
    step result{.adds_prefix_space = flag_or(settings, "add_prefix_space", true)};
    if (flag_or(settings, "use_regex", true)) {
      result.pattern =
          regex::from_pattern(R"('(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
    }
    return result;
  }

  static step read_split(const json& settings) {
    const std::string& behavior = string_at(settings, "behavior");
    const bool isolated = behavior == "Isolated";
    require(isolated || behavior == "Removed", R"(the "Split" behavior "{}" is not supported)", behavior);
    const bool invert = flag_or(settings, "invert", false);
    const json& pattern = object_at(settings, "pattern");
    return {.pattern = find(pattern, "String") != nullptr ? regex::from_literal(string_at(pattern, "String"))
                                                          : regex::from_pattern(string_at(pattern, "Regex")),
            .keeps_matches = isolated || invert,
            .keeps_gaps = isolated || !invert};
  }

  template <class OnWord>
  void run(std::size_t index, std::string_view text, regex::scratch& memory, const OnWord& on_word) const {
    if (text.empty()) return;
    if (index == steps_.size()) return on_word(text);
    const step& current = steps_[index];
    std::string prefixed;
    if (current.adds_prefix_space && !text.starts_with(' ')) text = prefixed.append(" ").append(text);
    if (!current.pattern) return run(index + 1, text, memory, on_word);

    std::size_t done = 0;
    for (std::size_t from = 0; from < text.size();) {
      const auto found = current.pattern->search(text, from, memory);
      if (!found) break;
      if (current.keeps_gaps) run(index + 1, text.substr(done, found->begin - done), memory, on_word);
      if (current.keeps_matches)
        run(index + 1, text.substr(found->begin, found->end - found->begin), memory, on_word);
      from = done = found->end;
      if (found->begin == found->end && from < text.size()) from += utf8::first(text.substr(from)).size;
    }
    if (current.keeps_gaps) run(index + 1, text.substr(done), memory, on_word);
  }

  std::vector<step> steps_;
};

}  // namespace stagecraft::detail::tokenizing
