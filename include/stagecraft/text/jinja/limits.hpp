#pragma once

#include <cstddef>

#include "stagecraft/core/require.hpp"

namespace stagecraft::detail::jinja {

// A template comes with a checkpoint and is not trusted, so its time, memory and stack are bounded.
inline constexpr std::size_t max_source_bytes = std::size_t{1} << 20U;
inline constexpr std::size_t max_nesting = 48;     ///< Of blocks and brackets, and of lists and mappings.
inline constexpr std::size_t max_recursion = 200;  ///< Of operations inside each other, macro calls included.
inline constexpr std::size_t max_string_length = std::size_t{1} << 24U;  ///< The output is one such string.
inline constexpr std::size_t max_steps = std::size_t{1} << 22U;
inline constexpr std::size_t max_characters = std::size_t{1} << 27U;  ///< Copied or compared, in all.

/// The work that one rendering may still do.
class budget {
 public:
  /// A step is an operation, or an item of a list or mapping that an operation visits.
  void spend_steps(std::size_t count) {
    require(count <= steps_, "the template takes more than {} steps", max_steps);
    steps_ -= count;
  }

  void spend_characters(std::size_t count) {
    require(count <= characters_, "the template handles more than {} characters", max_characters);
    characters_ -= count;
  }

 private:
  std::size_t steps_ = max_steps;
  std::size_t characters_ = max_characters;
};

/// Counts a level of recursion for as long as it lives.
class nesting_guard {
 public:
  nesting_guard(std::size_t& depth, std::size_t limit) : depth_(&depth) {
    require(depth < limit, "the template nests more than {} deep", limit);
    ++depth;
  }
  nesting_guard(const nesting_guard&) = delete;
  nesting_guard& operator=(const nesting_guard&) = delete;
  ~nesting_guard() { --*depth_; }

 private:
  std::size_t* depth_;
};

}  // namespace stagecraft::detail::jinja
