#pragma once

#include <exception>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/program/execution.hpp"

namespace stagecraft {

struct program_message {
  chat_role role;
  std::string content;

  friend bool operator==(const program_message&, const program_message&) = default;
};

namespace detail {

/// Which nodes hold one stream's text, variables and messages.
struct stream_outline {
  struct variable {
    std::vector<int> nodes;
    bool is_list = false;
  };

  struct message {
    chat_role role;
    int prefix;
    int last = no_node;  ///< Of its content, once it has closed.
  };

  int last = no_node;
  std::map<std::string, variable> variables;
  std::vector<message> messages;
};

}  // namespace detail

/// What a stream has made. A call waits for what it reads, and throws the stream's error if that came first.
class program_result {
 public:
  program_result(std::shared_ptr<detail::execution> run, detail::stream_outline outline,
                 std::exception_ptr failure = {})
      : run_(std::move(run)), outline_(std::move(outline)), failure_(std::move(failure)) {}

  [[nodiscard]] std::string text() const {
    if (failure_) std::rethrow_exception(failure_);
    return running("the text").text(outline_.last);
  }

  std::string operator[](const std::string& name) const { return running(name).piece(node_of(name)); }

  /// A variable that `join` gathered, in the order of the forks.
  [[nodiscard]] std::vector<std::string> list(const std::string& name) const {
    std::vector<std::string> values;
    for (const int node : find(name).nodes) values.push_back(running(name).piece(node));
    return values;
  }

  [[nodiscard]] std::vector<program_message> messages() const {
    std::vector<program_message> all;
    for (const auto& [role, prefix, last] : outline_.messages) {
      if (last != no_node) all.push_back({role, running("the messages").text(last, prefix)});
    }
    return all;
  }

  /// What stopped the stream, if anything did.
  [[nodiscard]] std::exception_ptr failure() const {
    detail::execution& run = running("the failure");
    try {
      if (!failure_ && outline_.last != no_node) run.piece(outline_.last);
      return failure_;
    } catch (...) {
      return std::current_exception();
    }
  }

 private:
  friend class program_state;

  [[nodiscard]] detail::execution& running(const std::string& wanted) const {
    require(run_ != nullptr, "a program that reads {} cannot be compiled; run it as it is", wanted);
    return *run_;
  }

  [[nodiscard]] const detail::stream_outline::variable& find(const std::string& name) const {
    const auto found = outline_.variables.find(name);
    if (found == outline_.variables.end() && failure_) std::rethrow_exception(failure_);
    require(found != outline_.variables.end(), "the program has no variable \"{}\"", name);
    return found->second;
  }

  [[nodiscard]] int node_of(const std::string& name) const {
    require(!find(name).is_list, "the variable \"{}\" was gathered from forks, so it is a list", name);
    return find(name).nodes.front();
  }

  std::shared_ptr<detail::execution> run_;  ///< Null while a program is traced.
  detail::stream_outline outline_;
  std::exception_ptr failure_;
};

}  // namespace stagecraft
