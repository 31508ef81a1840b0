#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace stagecraft::detail {

/// Matches the start of a name against the plain patterns that configs use after "re:": characters, `.`,
/// `\d`, sets, `*`, `+`, `?`, `^`, `$`, and alternatives in brackets that neither nest nor repeat.
class module_pattern {
 public:
  /// Empty if the pattern uses anything else.
  [[gnu::cold]] static std::optional<bool> matches(std::string_view pattern, std::string_view name) {
    std::string start(name.size() + 1, 0);
    start[0] = 1;
    module_pattern reader(pattern, name);
    const bool found = reader.alternatives(start, false).find('\1') != std::string::npos;
    return reader.understood_ && reader.rest_.empty() ? std::optional(found) : std::nullopt;
  }

 private:
  /// For each length of the name's start, whether the pattern so far can match it.
  using places = std::string;

  module_pattern(std::string_view pattern, std::string_view name) : rest_(pattern), name_(name) {}

  bool take(std::string_view text) {
    const bool found = rest_.starts_with(text);
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  [[gnu::cold]] places alternatives(const places& from, bool is_inner) {
    places all(from.size(), 0);
    do {
      places own = from;
      while (understood_ && !rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        if (!is_inner && (take("(?:") || take("("))) {
          own = alternatives(own, true);
          understood_ = understood_ && take(")");
        } else if (take("^")) {
          std::fill(own.begin() + 1, own.end(), 0);
        } else if (take("$")) {
          std::fill(own.begin(), own.end() - 1, 0);
        } else {
          own = after(take_set(), own);
        }
      }
      for (std::size_t i = 0; i < all.size(); ++i) all[i] |= own[i];
    } while (take("|"));
    return all;
  }

  /// The characters that the next item stands for, spelt as between square brackets.
  std::string_view take_set() {
    if (take(".")) return " -~";
    if (take("\\d")) return "0-9";
    const bool is_set = take("[");
    const bool is_escaped = !is_set && take("\\");
    const std::string_view set = rest_.substr(0, is_set ? rest_.find(']') : 1);
    rest_.remove_prefix(set.size());
    const bool is_plain = set.find_first_of(is_set ? "^\\" : "(*+?{") == std::string_view::npos;
    understood_ = is_escaped ? set == "." || set == "_" || set == "-" : is_plain && (!is_set || take("]"));
    return set;
  }

  places after(std::string_view set, const places& from) {
    const bool any_number = take("*");
    const bool repeats = any_number || take("+");
    places to = any_number || (!repeats && take("?")) ? from : places(from.size(), 0);
    for (std::size_t i = 0; i < name_.size(); ++i) {
      if ((from[i] != 0 || (repeats && to[i] != 0)) && holds(set, name_[i])) to[i + 1] = 1;
    }
    return to;
  }

  static bool holds(std::string_view set, char character) {
    for (std::size_t i = 0; i < set.size(); ++i) {
      const char low = set[i];
      if (i + 2 < set.size() && set[i + 1] == '-') i += 2;
      if (low <= character && character <= set[i]) return true;
    }
    return false;
  }

  std::string_view rest_;
  std::string_view name_;
  bool understood_ = true;
};

/// Whether an entry of a config's list names a module: as "re:" and a pattern, or as whole parts of its name.
[[gnu::cold]] inline std::optional<bool> names_module(std::string_view entry, std::string_view module) {
  if (entry.starts_with("re:")) return module_pattern::matches(entry.substr(3), module);
  const auto dotted = [](std::string_view text) { return std::string(".").append(text).append("."); };
  return dotted(module).find(dotted(entry)) != std::string::npos;
}

}  // namespace stagecraft::detail
