#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/api/reply_settings.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

inline constexpr int no_node = -1;

/// One step of a program. It appends a piece to the text that ends at `previous`.
struct program_node {
  enum class form : std::uint8_t {
    constant,
    argument,
    gen,
    select,
    variable,  ///< Repeats the piece of `source`.
    join,      ///< Only waits for `source`.
  };

  form kind = form::constant;
  std::string name = {};
  std::string text = {};  ///< A constant, or the value of an argument that `is_bound`.
  bool is_bound = false;
  bool is_mark = false;
  reply_settings settings = {};
  std::vector<std::string> choices = {};
  int id = no_node;  ///< In order of creation.
  int previous = no_node;
  int source = no_node;
  int stream = 0;  ///< In order of creation.

  [[nodiscard]] std::vector<int> inputs() const {
    std::vector<int> ids{previous, source};
    std::erase(ids, no_node);
    return ids;
  }
};

/// The nodes that a program's result needs, each after its inputs.
class program_graph {
 public:
  /// `all` are by id.
  program_graph(const std::vector<program_node>& all, int last) {
    std::vector<int> needed;
    std::vector<std::vector<int>> users(all.size());
    if (last != no_node) needed.push_back(last);
    for (std::size_t i = 0; i < needed.size(); ++i) {
      streams_.try_emplace(all[needed[i]].stream, static_cast<int>(streams_.size()));
      for (const int input : all[needed[i]].inputs()) {
        if (users[input].empty()) needed.push_back(input);
        users[input].push_back(needed[i]);
      }
    }
    std::vector<std::size_t> missing(all.size());
    for (const int id : needed) {
      std::ranges::sort(users[id]);
      missing[id] = all[id].inputs().size();
    }
    for (const program_node& node : all) {
      if (node.inputs().empty() && (node.id == last || !users[node.id].empty())) nodes_.push_back(node);
    }
    for (std::size_t i = 0; i < nodes_.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows
      for (const int user : users[nodes_[i].id]) {
        if (--missing[user] == 0) nodes_.push_back(all[user]);
      }
    }
  }

  [[nodiscard]] const std::vector<program_node>& nodes() const { return nodes_; }

  /// A line for each node. Streams are numbered breadth-first from the result.
  [[nodiscard]] std::string to_string() const {
    std::string lines;
    for (const program_node& node : nodes_) {
      lines +=
          fmt::format("stream {:2}: %{} = {}{}\n", streams_.at(node.stream), node.id,
                      node.previous == no_node ? "" : fmt::format("%{} + ", node.previous), describe(node));
    }
    return lines;
  }

 private:
  static std::string in_quotes(std::string_view text) {
    constexpr std::string_view escaped = "\n\r\t\\'";
    std::string out = "'";
    for (const char letter : text) {
      const std::size_t found = escaped.find(letter);
      out += found == std::string_view::npos ? std::string{letter} : std::string{'\\', "nrt\\'"[found]};
    }
    return out + "'";
  }

  static std::string describe(const program_node& node) {
    using form = program_node::form;
    const std::string name = in_quotes(node.name);
    const std::string text = in_quotes(node.text);
    if (node.kind == form::constant) return fmt::format("Constant({})", text);
    if (node.kind == form::argument)
      return fmt::format("Argument(name={}, value={})", node.name, node.is_bound ? text : "None");
    if (node.kind == form::variable) return fmt::format("Variable({}, source=%{})", name, node.source);
    if (node.kind == form::join) return fmt::format("Join(source=%{})", node.source);
    return fmt::format("{}({})", node.kind == form::gen ? "Gen" : "Select", name);
  }

  std::vector<program_node> nodes_;
  std::map<int, int> streams_;
};

}  // namespace stagecraft
