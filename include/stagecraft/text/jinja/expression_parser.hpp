#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/lexeme_cursor.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/syntax.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

/// Jinja's expressions, by precedence climbing.
class expression_parser {
 public:
  explicit expression_parser(lexeme_cursor& input) : input_(&input) {}

  node start(form kind, std::string_view name = "") const {
    return {.kind = kind, .line = input_->peek().line, .name = std::string(name)};
  }

  node constant(value held) const { return {.line = input_->peek().line, .constant = std::move(held)}; }

  node expression() {
    const nesting_guard guard(depth_, max_nesting);
    node result = without_conditional();
    while (input_->accept("if")) {
      result = start(form::conditional).add(without_conditional()).add(std::move(result));
      result.add(input_->accept("else") ? expression() : constant({}));
    }
    return result;
  }

  /// For the items of a loop, where an `if` belongs to the statement.
  node without_conditional() { return operation(level::either); }

  /// Items separated by commas, up to and including `closer`, become parts of `whole`.
  template <class Item>
  void separated(node& whole, std::string_view closer, const Item& item) {
    while (!input_->accept(closer)) {
      whole.add(item());
      if (!input_->sees(closer)) input_->expect(",");
    }
  }

 private:
  using category = lexeme::category;
  enum class level : std::uint8_t {
    none,
    either,
    both,
    negation,
    comparison,
    sum,
    concatenation,
    product,
    operand
  };

  level next_operator() const {
    if (input_->sees("or")) return level::either;
    if (input_->sees("and")) return level::both;
    if (input_->sees_any({"==", "!=", "<", "<=", ">", ">=", "in"}) ||
        (input_->sees("not") && input_->sees("in", 1)))
      return level::comparison;
    if (input_->sees_any({"+", "-"})) return level::sum;
    if (input_->sees("~")) return level::concatenation;
    return input_->sees_any({"*", "/", "//", "%"}) ? level::product : level::none;
  }

  /// Takes in operators that bind at least as tightly as `lowest`.
  node operation(level lowest) {
    node left = lowest <= level::negation && input_->sees("not") ? negation() : filtered(signed_operand());
    for (level found = next_operator(); found >= lowest; found = next_operator()) {
      node joint = start(form::binary, input_->accept("not") ? "not " : "");
      joint.name += input_->take();
      left = joint.add(std::move(left)).add(operation(static_cast<level>(static_cast<int>(found) + 1)));
      require(found != level::comparison || next_operator() != found,
              "chained comparisons are not supported");
    }
    return left;
  }

  node negation() {
    const nesting_guard guard(depth_, max_nesting);
    node result = start(form::unary, input_->take());
    return result.add(operation(level::negation));
  }

  node signed_operand() {
    if (!input_->sees_any({"-", "+"})) return with_suffixes(primary());
    const nesting_guard guard(depth_, max_nesting);
    node result = start(form::unary, input_->take());
    return result.add(signed_operand());
  }

  node primary() {
    if (input_->sees(category::number)) return number();
    if (input_->sees(category::string)) {
      std::string text;
      while (input_->sees(category::string)) text += input_->take();
      return constant(value::string(text));
    }
    if (input_->sees(category::name)) return named();
    if (input_->accept("(")) return parenthesized();
    node result = start(input_->sees("[") ? form::list : form::mapping);
    if (input_->accept("[")) {
      separated(result, "]", [&] { return expression(); });
      return result;
    }
    if (!input_->accept("{")) input_->refuse("an expression");
    separated(result, "}", [&] {
      result.add(expression());
      input_->expect(":");
      return expression();
    });
    return result;
  }

  node named() {
    const std::string& name = input_->take();
    if (name == "true" || name == "True") return constant(value::boolean(true));
    if (name == "false" || name == "False") return constant(value::boolean(false));
    return name == "none" || name == "None" ? constant(value::none()) : start(form::variable, name);
  }

  node number() {
    const std::string& digits = input_->take();
    const auto parse = [&](auto parsed) {
      const auto [end, problem] = std::from_chars(digits.data(), digits.data() + digits.size(), parsed);
      require(problem == std::errc() && end == digits.data() + digits.size(),
              "the number {:.40} is not supported", digits);
      return parsed;
    };
    const bool is_real = digits.find_first_of(".e") != std::string::npos;
    return constant(is_real ? value::real(parse(0.0)) : value::integer(parse(std::int64_t{0})));
  }

  node parenthesized() {
    node tuple = start(form::tuple);
    if (input_->accept(")")) return tuple;
    node first = expression();
    if (input_->accept(")")) return first;
    input_->expect(",");
    tuple.add(std::move(first));
    separated(tuple, ")", [&] { return expression(); });
    return tuple;
  }

  node with_suffixes(node subject) {
    while (input_->sees_any({".", "[", "("})) {
      if (input_->sees("(")) {
        subject = with_arguments(start(form::call).add(std::move(subject)));
      } else if (input_->take() == "[") {
        subject = subscripted(std::move(subject));
      } else if (input_->sees(category::number)) {
        subject = start(form::subscript).add(std::move(subject)).add(number());
      } else {
        subject = start(form::attribute, input_->expect_name()).add(std::move(subject));
        subject.constant = value::string(subject.name);
      }
    }
    return subject;
  }

  node subscripted(node subject) {
    const auto bound = [&] { return input_->sees_any({":", "]"}) ? constant(value::none()) : expression(); };
    node result = start(form::subscript).add(std::move(subject));
    result.add(bound());
    if (input_->accept(":")) {
      result.kind = form::slice;
      result.add(bound());
      input_->accept(":");
      result.add(bound());
    }
    input_->expect("]");
    return result;
  }

  node with_arguments(node callee) {
    if (!input_->accept("(")) return callee;
    separated(callee, ")", [&] {
      if (!input_->sees("=", 1)) return expression();
      node keyword = start(form::keyword, input_->expect_name());
      input_->take();
      keyword.add(expression());
      return keyword;
    });
    return callee;
  }

  node filtered(node subject) {
    while (input_->sees_any({"|", "is"})) {
      if (input_->take() == "is") {
        subject = tested(std::move(subject));
      } else {
        subject = with_arguments(start(form::filter, input_->expect_name()).add(std::move(subject)));
      }
    }
    return subject;
  }

  node tested(node subject) {
    const bool negated = input_->accept("not");
    node test = start(form::test, input_->expect_name()).add(std::move(subject));
    const bool has_bare_argument = input_->sees(category::string) || input_->sees(category::number) ||
                                   input_->sees_any({"[", "{"}) ||
                                   (input_->sees(category::name) && !input_->sees_any({"else", "or", "and"}));
    if (has_bare_argument) {
      test.add(with_suffixes(primary()));
    } else {
      test = with_arguments(std::move(test));
    }
    if (negated) return start(form::unary, "not").add(std::move(test));
    return test;
  }

  lexeme_cursor* input_;
  std::size_t depth_ = 0;
};

}  // namespace stagecraft::detail::jinja
