#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/text/grammar/grammar.hpp"

/// Rules for the decimal numbers between two bounds.
namespace stagecraft::detail::grammars {

/// With 15 digits, a number's text and its double compare alike.
inline constexpr std::int64_t largest_digits = 999'999'999'999'999;
inline constexpr int most_decimals = 6;

/// The strings of digits from `low` to `high`, which have one length and any point in one place.
inline rule_id digits_between(grammar& rules, std::string_view low, std::string_view high) {
  if (low == high) return rules.literal(low);
  const auto rest_of = [&](char digit) {
    std::string rest(low.substr(1));
    std::ranges::replace_if(rest, [](char one) { return one != '.'; }, digit);
    return rest;
  };
  const std::string zeros = rest_of('0');
  const std::string nines = rest_of('9');
  const auto led_by = [&](int first, int last, std::string_view from, std::string_view to) {
    if (first > last) return grammar::nothing;
    return rules.sequence({rules.bytes(first, last), digits_between(rules, from, to)});
  };
  if (low[0] == high[0] || (low.substr(1) == zeros && high.substr(1) == nines))
    return led_by(low[0], high[0], low.substr(1), high.substr(1));
  return rules.choice({led_by(low[0], low[0], low.substr(1), nines),
                       led_by(low[0] + 1, high[0] - 1, zeros, nines),
                       led_by(high[0], high[0], zeros, high.substr(1))});
}

/// From `low` to `high` units of the last of `decimals` places, without a sign.
inline rule_id magnitudes_between(grammar& rules, std::int64_t low, std::int64_t high, int decimals) {
  const auto spell = [&](std::int64_t units) {
    std::string text = fmt::format("{:0{}}", units, decimals + 1);
    return decimals > 0 ? text.insert(text.size() - decimals, ".") : text;
  };
  std::vector<rule_id> lengths;
  for (auto next = std::llround(std::pow(10, decimals + 1)); low <= high; next *= 10) {
    if (low >= next) continue;
    lengths.push_back(digits_between(rules, spell(low), spell(std::min<std::int64_t>(high, next - 1))));
    low = next;
  }
  return rules.choice(std::move(lengths));
}

/// Both bounds are included, and may be infinite.
inline rule_id numbers_between(grammar& rules, double least, double most, bool whole) {
  std::vector<rule_id> forms;
  for (int decimals = 0; decimals <= (whole ? 0 : most_decimals); ++decimals) {
    const double scale = std::pow(10, decimals);
    const auto units_from = [&](double bound) -> std::int64_t {
      constexpr auto largest = static_cast<double>(largest_digits);
      const auto units = std::llround(std::clamp(bound * scale, -largest, largest));
      return static_cast<double>(units) / scale >= bound ? units : units + 1;
    };
    const std::int64_t low = units_from(least);
    const std::int64_t high = -units_from(-most);
    forms.push_back(magnitudes_between(rules, std::max<std::int64_t>(low, 0), high, decimals));
    forms.push_back(rules.sequence(
        {rules.literal("-"), magnitudes_between(rules, std::max<std::int64_t>(-high, 1), -low, decimals)}));
  }
  return rules.choice(std::move(forms));
}

}  // namespace stagecraft::detail::grammars
