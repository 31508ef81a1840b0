#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

/// What a node is, with the parts that it has.
enum class form : std::uint8_t {
  constant,
  variable,     ///< By `name`.
  list,         ///< Items.
  tuple,        ///< Items.
  mapping,      ///< Keys and values in turn.
  attribute,    ///< Subject; `name`, which is also the `constant`.
  subscript,    ///< Subject, key.
  slice,        ///< Subject, start, stop, step.
  unary,        ///< Operand; the operator is `name`.
  binary,       ///< Left, right; the operator is `name`.
  conditional,  ///< Condition, value, alternative.
  call,         ///< Callee, arguments.
  filter,       ///< Subject, arguments; by `name`.
  test,         ///< Subject, arguments; by `name`.
  keyword,      ///< An argument's value or a parameter's default; by `name`.
  capture,      ///< A block, whose output is the value.
  block,        ///< Statements.
  output,       ///< Expression.
  branch,       ///< Conditions and blocks in turn.
  loop,         ///< Target, items, condition, block, block for no items.
  assignment,   ///< Target, expression.
  macro,        ///< Parameters, block; by `name`.
  loop_break,
  loop_continue,
};

/// An expression or a statement.
struct node {
  form kind = form::constant;
  std::size_t line = 0;
  std::string name = {};
  value constant = {};
  std::vector<node> parts = {};
  std::size_t height = 1;

  /// A chain such as `a + b + c` deepens the tree without deepening the parser, so it is bounded here.
  node&& add(node part) {
    height = std::max(height, part.height + 1);
    require(height <= max_recursion, "the template nests more than {} deep", max_recursion);
    parts.push_back(std::move(part));
    return std::move(*this);
  }
};

}  // namespace stagecraft::detail::jinja
