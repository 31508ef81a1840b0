#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/text/jinja/arguments.hpp"
#include "stagecraft/text/jinja/collections.hpp"
#include "stagecraft/text/jinja/filters.hpp"
#include "stagecraft/text/jinja/functions.hpp"
#include "stagecraft/text/jinja/letters.hpp"
#include "stagecraft/text/jinja/limits.hpp"
#include "stagecraft/text/jinja/methods.hpp"
#include "stagecraft/text/jinja/operators.hpp"
#include "stagecraft/text/jinja/predicates.hpp"
#include "stagecraft/text/jinja/printer.hpp"
#include "stagecraft/text/jinja/syntax.hpp"
#include "stagecraft/text/jinja/value.hpp"

namespace stagecraft::detail::jinja {

using variables = std::map<std::string, value>;

/// One rendering of a parsed template.
class interpreter {
 public:
  /// An error gives the line.
  static letters render(const node& program, variables globals) {
    interpreter self;
    self.globals_.names = std::move(globals);
    letters output;
    try {
      self.execute(program, self.globals_, output);
    } catch (const error& cause) {
      fail("line {}: {}", self.line_, cause.what());
    }
    return output;
  }

 private:
  /// Each turn of a loop, macro call and captured block has one; an `if` does not.
  struct scope {
    const scope* outer = nullptr;
    variables names = {};
  };

  enum class flow : std::uint8_t { onward, next_item, leave_loop };

  flow execute(const node& statement, scope& here, letters& output) {
    const nesting_guard guard(depth_, max_recursion);
    charge(statement);
    const std::vector<node>& parts = statement.parts;
    switch (statement.kind) {
      case form::block:
        for (const node& part : parts) {
          if (const flow next = execute(part, here, output); next != flow::onward) return next;
        }
        break;
      case form::branch:
        for (std::size_t arm = 0; arm < parts.size(); arm += 2) {
          if (evaluate(parts[arm], here).is_true()) return execute(parts[arm + 1], here, output);
        }
        break;
      case form::output:
        append_text(output, evaluate(parts[0], here), work_);
        break;
      case form::assignment:
        assign(parts[0], evaluate(parts[1], here), here);
        break;
      case form::loop:
        run_loop(statement, here, output);
        break;
      case form::macro:
        here.names[statement.name] = value::handle(type::macro, macros_.size());
        macros_.push_back(&statement);
        break;
      default:
        return statement.kind == form::loop_break ? flow::leave_loop : flow::next_item;
    }
    return flow::onward;
  }

  void charge(const node& current) {
    line_ = current.line;
    work_.spend_steps(1);
    work_.spend_characters(current.name.size());
  }

  void assign(const node& target, const value& assigned, scope& here) {
    charge(target);
    if (target.kind == form::variable) {
      here.names[target.name] = assigned;
    } else if (target.kind == form::attribute) {
      const value owner = evaluate(target.parts[0], here);
      if (!owner.is(type::name_space)) owner.refuse_as("a namespace to assign to");
      namespaces_[owner.index()][target.name] = assigned;
    } else {
      const values items = elements_of(assigned, work_);
      require(items.size() == target.parts.size(), "cannot unpack {} items into {} names", items.size(),
              target.parts.size());
      for (std::size_t i = 0; i < items.size(); ++i) assign(target.parts[i], items[i], here);
    }
  }

  void run_loop(const node& loop, const scope& here, letters& output) {
    const node& target = loop.parts[0];
    values items;
    for (const value& item : elements_of(evaluate(loop.parts[1], here), work_)) {
      scope trial{.outer = &here};
      assign(target, item, trial);
      if (evaluate(loop.parts[2], trial).is_true()) items.push_back(item);
    }
    // Jinja runs the `else` unless some turn reaches the end of the body.
    bool has_finished_a_turn = false;
    for (std::size_t at = 0; at < items.size(); ++at) {
      scope turn{.outer = &here};
      assign(target, items[at], turn);
      turn.names["loop"] = loop_variable(items, at);
      const flow next = execute(loop.parts[3], turn, output);
      if (next == flow::leave_loop) break;
      has_finished_a_turn = has_finished_a_turn || next == flow::onward;
    }
    scope otherwise{.outer = &here};
    if (!has_finished_a_turn) execute(loop.parts[4], otherwise, output);
  }

  value loop_variable(const values& items, std::size_t at) {
    const std::size_t after = items.size() - at - 1;
    work_.spend_steps(loop_keys_.size());
    return value::mapping(loop_keys_, {value::boolean(at == 0), value::boolean(after == 0), value::count(at),
                                       value::count(at + 1), value::count(after), value::count(after + 1),
                                       value::count(items.size()), at == 0 ? value() : items[at - 1],
                                       after == 0 ? value() : items[at + 1]});
  }

  value evaluate(const node& expression, const scope& here) {
    const nesting_guard guard(depth_, max_recursion);
    charge(expression);
    const std::vector<node>& parts = expression.parts;
    switch (expression.kind) {
      case form::constant:
        return expression.constant;
      case form::variable:
        return look_up(expression.name, here);
      case form::conditional:
        return evaluate(parts[evaluate(parts[0], here).is_true() ? 1 : 2], here);
      case form::binary:
        return evaluate_binary(expression, here);
      case form::call:
        return evaluate_call(expression, here);
      case form::filter:
      case form::test:
        return evaluate_filter(expression, here);
      case form::capture:
        return captured(parts[0], {.outer = &here});
      default:
        return combine(expression, evaluate_all(parts, here));
    }
  }

  values evaluate_all(const std::vector<node>& parts, const scope& here) {
    values results;
    results.reserve(parts.size());
    for (const node& part : parts) results.push_back(evaluate(part, here));
    return results;
  }

  /// The forms that evaluate all their parts first.
  value combine(const node& expression, values parts) {
    switch (expression.kind) {
      case form::list:
        return value::sequence(type::list, std::move(parts));
      case form::tuple:
        return value::sequence(type::tuple, std::move(parts));
      case form::mapping:
        return mapping_of(parts);
      case form::slice:
        return slice_of(parts[0], parts[1], parts[2], parts[3], work_);
      case form::subscript:
        return member_of(parts[0], parts[1]);
      case form::attribute:
        // After a dot, a method hides an item of the same name.
        if (parts[0].is(type::mapping) && is_mapping_method(expression.name))
          return value::named(type::function, expression.name);
        return member_of(parts[0], expression.constant);
      default:
        if (expression.name == "not") return value::boolean(!parts[0].is_true());
        return arithmetic("*", value::integer(expression.name == "-" ? -1 : 1), parts[0]);
    }
  }

  value mapping_of(const values& keys_and_items) {
    values keys;
    values items;
    for (std::size_t i = 0; i < keys_and_items.size(); i += 2) {
      if (const std::size_t at = position_of(keys_and_items[i], keys, work_); at != not_found) {
        items[at] = keys_and_items[i + 1];
      } else {
        keys.push_back(keys_and_items[i]);
        items.push_back(keys_and_items[i + 1]);
      }
    }
    return value::mapping(std::move(keys), std::move(items));
  }

  value member_of(const value& subject, const value& key) {
    if (!subject.is(type::name_space)) return item_of(subject, key, work_);
    work_.spend_characters(key.size());
    const variables& members = namespaces_[subject.index()];
    const std::string name = to_utf8(key.as_string());
    const auto found = members.find(name);
    return found != members.end() ? found->second : value::named(type::undefined, name);
  }

  static value look_up(const std::string& name, const scope& here) {
    for (const scope* each = &here; each != nullptr; each = each->outer) {
      if (const auto found = each->names.find(name); found != each->names.end()) return found->second;
    }
    return value::named(is_global_function(name) ? type::function : type::undefined, name);
  }

  value evaluate_binary(const node& expression, const scope& here) {
    const std::string& symbol = expression.name;
    value left = evaluate(expression.parts[0], here);
    const bool is_logical = symbol == "and" || symbol == "or";
    if (is_logical && left.is_true() == (symbol == "or")) return left;
    value right = evaluate(expression.parts[1], here);
    return is_logical ? right : apply_operator(symbol, left, right, work_);
  }

  /// The arguments are the parts after the first.
  call evaluate_arguments(const std::string& name, const node& expression, const scope& here) {
    call result{.name = name};
    for (std::size_t i = 1; i < expression.parts.size(); ++i) {
      const node& argument = expression.parts[i];
      if (argument.kind == form::keyword) {
        charge(argument);
        result.keywords.emplace_back(argument.name, evaluate(argument.parts[0], here));
      } else {
        result.positional.push_back(evaluate(argument, here));
      }
    }
    return result;
  }

  value evaluate_filter(const node& expression, const scope& here) {
    const value subject = evaluate(expression.parts[0], here);
    const call filter = evaluate_arguments(expression.name, expression, here);
    return expression.kind == form::test ? value::boolean(passes(subject, filter, work_))
                                         : apply_filter(subject, filter, work_);
  }

  value evaluate_call(const node& expression, const scope& here) {
    const node& callee = expression.parts[0];
    const bool is_method = callee.kind == form::attribute;
    const value subject = evaluate(is_method ? callee.parts[0] : callee, here);
    call given = evaluate_arguments(callee.name, expression, here);
    if (is_method) return call_method(subject, given, work_);
    if (subject.is(type::macro)) return call_macro(*macros_[subject.index()], given);
    require(subject.is(type::function), "the function \"{}\" is not supported", callee.name);
    given.name = subject.name();
    return given.name == "namespace" ? new_namespace(given) : call_function(given, work_);
  }

  value new_namespace(const call& given) {
    require(given.positional.empty(), "\"namespace\" is supported with keyword arguments only");
    namespaces_.emplace_back(given.keywords.begin(), given.keywords.end());
    return value::handle(type::name_space, namespaces_.size() - 1);
  }

  value call_macro(const node& macro, const call& given) {
    std::vector<std::string_view> names;
    for (std::size_t i = 0; i + 1 < macro.parts.size(); ++i) names.emplace_back(macro.parts[i].name);
    work_.spend_steps(names.size() * given.keywords.size());
    const values bound = given.bind(names);
    scope inside{.outer = &globals_};
    for (std::size_t i = 0; i < names.size(); ++i) {
      const node& parameter = macro.parts[i];
      charge(parameter);
      const bool takes_default = !parameter.parts.empty() && !given.gives(i, names[i]);
      inside.names[parameter.name] = takes_default ? evaluate(parameter.parts[0], inside) : bound[i];
    }
    return captured(macro.parts.back(), std::move(inside));
  }

  value captured(const node& block, scope inside) {
    letters output;
    execute(block, inside, output);
    return value::string(std::move(output));
  }

  values loop_keys_ = {value::string("first"),  value::string("last"),      value::string("index0"),
                       value::string("index"),  value::string("revindex0"), value::string("revindex"),
                       value::string("length"), value::string("previtem"),  value::string("nextitem")};
  scope globals_;
  std::vector<variables> namespaces_;  // Owned here, so that one which holds itself does not leak.
  std::vector<const node*> macros_;
  budget work_;
  std::size_t depth_ = 0;
  std::size_t line_ = 1;
};

}  // namespace stagecraft::detail::jinja
