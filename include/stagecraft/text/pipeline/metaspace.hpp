#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/pipeline/settings.hpp"

namespace stagecraft::detail::tokenizing {

/// Spells each space as a visible mark, and may put one more in front, as SentencePiece does.
struct metaspace {
  std::string mark;
  bool prefixes_first = false;  ///< The text's first part.
  bool prefixes_rest = false;   ///< Those after an added token or a cut.
  // Only a SentencePiece model asks for these two.
  bool prefixes_marks = false;  ///< Even a part that already begins with a mark gets the prefix.
  bool squeezes = false;        ///< A run of spaces counts as one, and as none at either end.

  metaspace() = default;

  [[gnu::cold]] explicit metaspace(const json& settings)
      : mark(string_at(settings, "replacement")),
        prefixes_marks(flag_or(settings, "add_dummy_prefix", false)),
        squeezes(flag_or(settings, "remove_extra_whitespaces", false)) {
    require(!mark.empty(), R"(the "replacement" of "Metaspace" is empty)");
    std::string_view scheme = string_or_empty(settings, "prepend_scheme");
    if (scheme.empty()) scheme = flag_or(settings, "add_prefix_space", true) ? "always" : "never";
    prefixes_rest = scheme == "always";
    prefixes_first = prefixes_rest || scheme == "first";
    require(prefixes_first || scheme == "never", R"(the "prepend_scheme" "{}" is not supported)", scheme);
  }

  std::string apply(std::string_view text, bool at_start) const {
    const bool is_marked = text.starts_with(' ') || text.starts_with(mark);
    const bool prefixed = (at_start ? prefixes_first : prefixes_rest) && (prefixes_marks || !is_marked);
    std::string result = prefixed ? mark : std::string();
    for (std::size_t at = 0; at < text.size(); ++at) {
      if (text[at] != ' ') {
        result += text[at];
      } else if (!squeezes || (at != 0 && text[at - 1] != ' ')) {
        result += mark;
      }
    }
    while (squeezes && result.ends_with(mark)) result.resize(result.size() - mark.size());
    return result;
  }
};

}  // namespace stagecraft::detail::tokenizing
