#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/program/backend.hpp"
#include "stagecraft/program/graph.hpp"

/// What a program appends to its state.
namespace stagecraft {

/// Text, or steps that make text. `+` joins them.
class program_pieces {
 public:
  template <std::convertible_to<std::string_view> Text>
  program_pieces(const Text& text)
      : program_pieces(program_node{.text = std::string(std::string_view(text))}) {}
  explicit program_pieces(program_node node) : items_{{std::move(node)}} {}

  program_pieces(chat_role role, const program_pieces& content) : items_(content.items_) {
    items_.insert(items_.begin(), {.opens = role});
    items_.push_back({.closes = true});
  }

  friend program_pieces operator+(program_pieces left, const program_pieces& right) {
    left.items_.insert(left.items_.end(), right.items_.begin(), right.items_.end());
    return left;
  }

 private:
  friend class program_state;

  struct item {
    program_node node = {};
    std::optional<chat_role> opens = {};
    bool closes = false;
  };

  std::vector<item> items_;
};

inline program_pieces argument(std::string name) {
  return program_pieces(program_node{.kind = program_node::form::argument, .name = std::move(name)});
}

/// What the model writes next. It is kept as the variable `name`.
inline program_pieces gen(std::string name, reply_settings settings = {}) {
  return program_pieces(program_node{
      .kind = program_node::form::gen, .name = std::move(name), .settings = std::move(settings)});
}

/// The choice whose tokens have the best mean log-probability. It is kept as the variable `name`.
inline program_pieces select(std::string name, std::vector<std::string> choices) {
  require(!choices.empty(), "select \"{}\" has no choices", name);
  for (const std::string& choice : choices)
    require(!choice.empty(), "select \"{}\" has an empty choice", name);
  return program_pieces(program_node{
      .kind = program_node::form::select, .name = std::move(name), .choices = std::move(choices)});
}

inline program_pieces system_turn(const program_pieces& content) { return {chat_role::system, content}; }
inline program_pieces user_turn(const program_pieces& content) { return {chat_role::user, content}; }
inline program_pieces assistant_turn(const program_pieces& content) {
  return {chat_role::assistant, content};
}

}  // namespace stagecraft
