#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/expression_parser.hpp"
#include "stagecraft/text/jinja/lexeme_cursor.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/syntax.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

/// Jinja's statements.
class parser {
 public:
  /// The template as one block. An error gives the line.
  static node parse(std::string_view source) {
    parser reader(source);
    try {
      return reader.block({}, place::top);
    } catch (const error& cause) {
      fail("line {}: {}", reader.input_.peek().line, cause.what());
    }
  }

 private:
  /// The innermost scope, which decides whether a macro or a `break` may appear.
  enum class place : std::uint8_t { top, loop, other };

  explicit parser(std::string_view source) : input_(source), expressions_(input_) {}

  /// Stops after the "{%" of a tag that starts with one of `enders`.
  node block(std::initializer_list<std::string_view> enders, place where) {
    const nesting_guard guard(depth_, max_nesting);
    node result = expressions_.start(form::block);
    while (!input_.sees(lexeme::category::end)) {
      if (input_.sees(lexeme::category::text)) {
        result.add(expressions_.start(form::output).add(expressions_.constant(value::string(input_.take()))));
      } else if (input_.take() == "{{") {
        result.add(output());
      } else if (input_.sees_any(enders)) {
        return result;
      } else {
        result.add(statement(where));
        input_.expect("%}");
      }
    }
    if (enders.size() != 0) input_.refuse(fmt::format("\"{}\"", *enders.begin()));
    return result;
  }

  node body(std::initializer_list<std::string_view> enders, place where) {
    input_.expect("%}");
    return block(enders, where);
  }

  node body_until(std::string_view ender, place where) {
    node result = body({ender}, where);
    input_.take();
    return result;
  }

  node output() {
    node shown = expressions_.expression();
    input_.expect("}}");
    // `safe` changes nothing as the last step. Anywhere else it would make `+` escape HTML.
    const bool ends_safe = shown.kind == form::filter && shown.name == "safe";
    return expressions_.start(form::output).add(std::move(ends_safe ? shown.parts[0] : shown));
  }

  /// Leaves the last "%}" to the caller.
  node statement(place where) {
    const std::string& tag = input_.expect_name();
    if (tag == "if") return branch(where);
    if (tag == "for") return loop();
    if (tag == "set") return assignment();
    if (tag == "generation") return expressions_.start(form::output).add(capture("endgeneration"));
    if (tag == "macro") {
      require(where == place::top, "a macro inside a loop or macro is not supported");
      return macro();
    }
    require(tag == "break" || tag == "continue", "the tag \"{}\" is not supported here", tag);
    require(where == place::loop, "\"{}\" is outside a loop", tag);
    return expressions_.start(tag == "break" ? form::loop_break : form::loop_continue);
  }

  node branch(place where) {
    node result = expressions_.start(form::branch);
    do {
      result.add(expressions_.expression());
      result.add(body({"endif", "elif", "else"}, where));
    } while (input_.accept("elif"));
    if (input_.take() == "else") {
      result.add(expressions_.constant(value::boolean(true)));
      result.add(body_until("endif", where));
    }
    return result;
  }

  node loop() {
    node result = expressions_.start(form::loop).add(target());
    input_.expect("in");
    result.add(expressions_.without_conditional());
    result.add(input_.accept("if") ? expressions_.expression() : expressions_.constant(value::boolean(true)));
    result.add(body({"endfor", "else"}, place::loop));
    result.add(input_.take() == "else" ? body_until("endfor", place::other)
                                       : expressions_.start(form::block));
    return result;
  }

  /// A name, or several that unpack a sequence.
  node target() {
    const bool bracketed = input_.accept("(");
    node first = expressions_.start(form::variable, input_.expect_name());
    node names = expressions_.start(form::tuple).add(first);
    while (input_.accept(",")) names.add(expressions_.start(form::variable, input_.expect_name()));
    if (bracketed) input_.expect(")");
    return std::move(names.parts.size() == 1 ? first : names);
  }

  node assignment() {
    node assigned = target();
    if (input_.accept("."))
      assigned = expressions_.start(form::attribute, input_.expect_name()).add(std::move(assigned));
    node result = expressions_.start(form::assignment).add(std::move(assigned));
    return result.add(input_.accept("=") ? expressions_.expression() : capture("endset"));
  }

  node capture(std::string_view ender) {
    return expressions_.start(form::capture).add(body_until(ender, place::other));
  }

  node macro() {
    node result = expressions_.start(form::macro, input_.expect_name());
    input_.expect("(");
    expressions_.separated(result, ")", [&] {
      node parameter = expressions_.start(form::keyword, input_.expect_name());
      if (input_.accept("=")) parameter.add(expressions_.expression());
      return parameter;
    });
    return result.add(body_until("endmacro", place::other));
  }

  lexeme_cursor input_;
  expression_parser expressions_;
  std::size_t depth_ = 0;
};

}  // namespace stagecraft::detail::jinja
