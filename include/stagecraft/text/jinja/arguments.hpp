#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

/// One call of a filter, test, method, function or macro.
struct call {
  std::string name;
  values positional = {};
  std::vector<std::pair<std::string, value>> keywords = {};

  /// One value for each parameter, undefined where the call gives none. Any other argument is an error.
  values bind(std::span<const std::string_view> parameters) const {
    require(positional.size() <= parameters.size(), "\"{}\" is supported with at most {} arguments, got {}",
            name, parameters.size(), positional.size());
    values bound = positional;
    bound.resize(parameters.size());
    for (const auto& [keyword, argument] : keywords) {
      const auto at = static_cast<std::size_t>(std::find(parameters.begin(), parameters.end(), keyword) -
                                               parameters.begin());
      require(at < parameters.size(), R"(the argument "{}" of "{}" is not supported)", keyword, name);
      require(at >= positional.size(), R"("{}" is given the argument "{}" twice)", name, keyword);
      bound[at] = argument;
    }
    return bound;
  }

  values bind(std::initializer_list<std::string_view> parameters) const {
    return bind(std::span(parameters.begin(), parameters.size()));
  }

  /// Tells a parameter that was left out from one that was given something undefined.
  bool gives(std::size_t position, std::string_view parameter) const {
    return position < positional.size() ||
           std::any_of(
               keywords.begin(), keywords.end(), [&](const auto& entry) { return entry.first == parameter; });
  }

  value only(std::string_view parameter) const { return bind({parameter})[0]; }

  void require_no_arguments() const { bind(std::span<const std::string_view>()); }

  /// The call that filters such as `select` describe in their arguments from `first` on.
  call forwarded(std::size_t first) const {
    require(first < positional.size(), "\"{}\" needs the name of a filter or test", name);
    return {
        .name = to_utf8(positional[first].as_string()),
        .positional = values(positional.begin() + static_cast<std::ptrdiff_t>(first) + 1, positional.end()),
        .keywords = keywords};
  }
};

}  // namespace stagecraft::detail::jinja
