#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/program/pieces.hpp"
#include "stagecraft/program/result.hpp"

namespace stagecraft {

namespace detail {

/// The arguments that a program takes, and those of them that it has been bound to.
struct program_signature {
  std::set<std::string> names;
  program_arguments bound = {};

  void require_known(const std::string& name) const {
    require(names.contains(name), "the program has no argument \"{}\"; it has [{}]", name,
            fmt::join(names, ", "));
  }

  /// Throws unless they complete it.
  [[nodiscard]] program_arguments with(const program_arguments& given) const {
    program_arguments all = bound;
    all.insert(given.begin(), given.end());
    for (const std::string& name : names) require(all.contains(name), "the argument \"{}\" is missing", name);
    for (const auto& entry : given) require_known(entry.first);
    return all;
  }
};

/// What the streams of one call of a program's body share.
struct recording {
  program_backend& backend;
  const program_signature& signature;
  std::vector<program_node> nodes = {};
  int streams = 1;
  std::vector<program_node> prefix = {};  ///< That every run starts with.
  bool prefix_has_ended = false;
};

}  // namespace detail

enum class join_mode : std::uint8_t {
  gather,       ///< Each variable that is new in the forks becomes a list.
  concatenate,  ///< Each fork's new text is appended.
};

/// One stream of a program, as its body sees it. Appending never waits; reading does. It is for the body's
/// thread, until the body returns.
class program_state : public program_result {
 public:
  program_state(detail::recording& shared, std::shared_ptr<detail::execution> run)
      : program_result(std::move(run), {}), shared_(&shared) {}

  program_state& operator+=(const program_pieces& pieces) {
    for (const program_pieces::item& item : pieces.items_) {
      if (item.opens) {
        open(*item.opens);
      } else if (item.closes) {
        outline_.messages.back().last = outline_.last;
        append({.text = suffix_, .is_mark = true});
      } else {
        append(item.node);
      }
    }
    return *this;
  }

  /// Stands for a variable of this stream, in this or another, without waiting for it.
  [[nodiscard]] program_pieces variable(const std::string& name) const {
    return program_pieces(
        program_node{.kind = program_node::form::variable, .name = name, .source = node_of(name)});
  }

  /// An argument's text, for a program that is not compiled.
  [[nodiscard]] const std::string& value_of(const std::string& name) const {
    shared_->signature.require_known(name);
    const program_arguments& bound = shared_->signature.bound;
    return (bound.contains(name) ? bound : running(fmt::format("the argument \"{}\"", name)).arguments)
        .at(name);
  }

  /// Copies that go on side by side.
  std::vector<program_state> fork(int count) {
    require_between("the number of forks", count, 0, 1 << 16);
    shared_->prefix_has_ended = true;
    std::vector<program_state> forks(count, *this);
    for (program_state& one : forks) {
      one.stream_ = shared_->streams++;
      one.origin_ = outline_.last;
    }
    return forks;
  }

  /// What follows waits for the forks, and fails if one of them does.
  void join(std::span<const program_state> forks, join_mode mode = join_mode::gather) {
    std::map<std::string, std::vector<int>> gathered;
    for (const program_state& one : forks) {
      if (one.outline_.last == one.origin_) continue;
      if (mode == join_mode::concatenate) {
        repeat(one);
        continue;
      }
      append({.kind = program_node::form::join, .source = one.outline_.last});
      for (const auto& [name, held] : one.outline_.variables) {
        if (held.nodes.front() > one.origin_)
          gathered[name].insert(gathered[name].end(), held.nodes.begin(), held.nodes.end());
      }
    }
    for (auto& [name, nodes] : gathered) outline_.variables[name] = {std::move(nodes), true};
  }

 private:
  friend class program;

  [[nodiscard]] const detail::stream_outline& outline() const { return outline_; }

  void open(chat_role role) {
    const bool is_first = outline_.messages.empty();
    require(is_first || outline_.messages.back().last != no_node,
            "roles cannot nest: {} opens within another", name_of(role));
    role_marks marks = shared_->backend.marks(role, is_first);
    suffix_ = std::move(marks.suffix);
    append({.text = std::move(marks.prefix), .is_mark = true});
    outline_.messages.push_back({role, outline_.last});
  }

  void repeat(const program_state& other) {
    std::vector<int> chain;
    for (int id = other.outline_.last; id != other.origin_; id = shared_->nodes[id].previous)
      chain.push_back(id);
    std::for_each(chain.rbegin(), chain.rend(), [&](int id) {
      const program_node& source = shared_->nodes[id];
      append({.kind = program_node::form::variable,
              .name = source.name,
              .is_mark = source.is_mark,
              .source = id});
    });
  }

  void append(program_node node) {
    using form = program_node::form;
    node.id = static_cast<int>(shared_->nodes.size());
    require(node.source < node.id, "the variable \"{}\" belongs to another run", node.name);
    if (node.kind == form::argument) {
      shared_->signature.require_known(node.name);
      node.is_bound = shared_->signature.bound.contains(node.name);
      if (node.is_bound) node.text = value_of(node.name);
    }
    node.previous = std::exchange(outline_.last, node.id);
    node.stream = stream_;
    if (node.kind == form::gen || node.kind == form::select) outline_.variables[node.name] = {{node.id}};
    if (node.kind != form::constant && !node.is_bound) shared_->prefix_has_ended = true;
    if (!shared_->prefix_has_ended) shared_->prefix.push_back(node);
    shared_->nodes.push_back(std::move(node));
    if (run_) run_->add(shared_->nodes.back());
  }

  detail::recording* shared_;
  int stream_ = 0;
  int origin_ = no_node;  ///< Where it was forked.
  std::string suffix_;    ///< Of the open role.
};

}  // namespace stagecraft
