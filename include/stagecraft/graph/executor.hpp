#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "stagecraft/core/error.hpp"
#include "stagecraft/core/profiler.hpp"
#include "stagecraft/graph/frame.hpp"
#include "stagecraft/graph/walk.hpp"

namespace stagecraft {

struct run_options {
  std::string name = "primary";  ///< A stage's range is this and the stage's index.
  std::string prefix = {};       ///< An operation's range is this and its `debug_name`.
  profiler* ranges = nullptr;
};

namespace detail {

/// Calls `op(state, previous)`, or `op(state)` if it takes no values; returning nothing hands on no values.
template <class Op, class Previous>
auto invoke(const Op& op, state_view<Op>& view, Previous& previous) {
  const auto call = [&] {
    if constexpr (std::is_invocable_v<const Op&, state_view<Op>&, Previous&&>) {
      return op(view, std::move(previous));
    } else {
      return op(view);
    }
  };
  if constexpr (std::is_void_v<decltype(call())>) {
    call();
    return values<>{};
  } else {
    return call();
  }
}

/// What the operation at `Entry` returns; for `none`, what the first operation is handed.
template <class List, class Input, int Entry>
struct returned {
  using op = type_at<Entry, entries<List>>;
  using previous = typename returned<List, Input, program<List>::facts.entries[Entry].previous>::type;
  using type = decltype(detail::invoke(std::declval<const op&>(), std::declval<state_view<op>&>(),
                                       std::declval<previous&>()));
};
template <class List, class Input>
struct returned<List, Input, none> {
  using type = std::conditional_t<program<List>::facts.is_block, values<>, Input>;
};

/// One run: its state, and the values on their way from one operation to the next.
template <class List, class Input>
class activation_record {
  static constexpr const auto& facts = program<List>::facts;
  static constexpr int entry_count = count(entries<List>{});

  template <int Entry>
  using arriving = typename returned<List, Input, facts.entries[Entry].previous>::type;

  template <class T>
  struct holder {
    std::optional<T> held;
  };
  template <class... Ts>
  struct holders : holder<Ts>... {
    template <class T>
    std::conditional_t<(std::is_same_v<T, Ts> || ...), holders, holders<Ts..., T>> operator+(holder<T>);
  };
  template <int... Entries>
  static auto holders_for(std::integer_sequence<int, Entries...>)
      -> decltype((holders<>{} + ... + holder<arriving<Entries>>{}));

 public:
  activation_record(Input input, run_options options) : options_(std::move(options)) {
    if constexpr (facts.is_block) {
      frame_.take_inputs(input);
      hand_over(values<>{});
    } else {
      hand_over(std::move(input));
    }
  }

  [[nodiscard]] const run_options& options() const { return options_; }

  template <int Entry, class Op>
  void operation(const Op& op) {
    const profile_range range(options_.ranges, options_.prefix, debug_name<Op>());
    auto view = frame_.template view<Entry>();
    auto previous = take<arriving<Entry>>();
    hand_over(detail::invoke(op, view, previous));
    frame_.template finish<Entry>();
  }

  template <int Entry>
  void junction() {
    static_assert(
        std::is_same_v<arriving<Entry>, typename returned<List, Input, facts.entries[Entry].rival>::type>,
        "stagecraft: a repeated body must return the values it is handed, and two arms the same values");
    frame_.template junction<Entry>();
  }

  auto result() {
    if constexpr (facts.is_block) {
      return frame_.give_outputs();
    } else {
      return take<arriving<entry_count>>();
    }
  }

 private:
  template <class Values>
  void hand_over(Values handed) {
    static_cast<holder<Values>&>(in_transit_).held.emplace(std::move(handed));
  }
  template <class Values>
  Values take() {
    return std::exchange(static_cast<holder<Values>&>(in_transit_).held, std::nullopt).value();
  }

  run_options options_;
  frame<List> frame_;
  decltype(holders_for(std::make_integer_sequence<int, entry_count + 1>{})) in_transit_;
};

/// Runs each operation as the walk meets it.
template <class Record>
class direct_visitor {
 public:
  explicit direct_visitor(Record& record) : record_(record) {}

  template <int Entry, std::size_t Item, class List>
  void operation(const List& list) {
    const run_options& options = record_.options();
    if (options.ranges != nullptr && !stage_range_) {
      stage_range_.emplace(options.ranges, options.name, std::to_string(stage_++));
    }
    record_.template operation<Entry>(boost::hana::at_c<Item>(list.items));
  }
  template <int Entry>
  void junction() {
    record_.template junction<Entry>();
  }
  void yield() { stage_range_.reset(); }

 private:
  Record& record_;
  int stage_ = 0;
  std::optional<profile_range> stage_range_;
};

}  // namespace detail

/// Runs a list to its end on a fresh state. A block takes its inputs from `input` and returns its outputs.
/// Any other list hands `input` to its first operation and returns what its last one returns.
template <class List, class Input = values<>>
auto run([[maybe_unused]] const List& list, Input input = Input{},
         [[maybe_unused]] run_options options = {}) {
  if constexpr (detail::can_run<List>()) {
    detail::activation_record<List, Input> record(std::move(input), std::move(options));
    detail::direct_visitor visitor(record);
    detail::walk<0>(list, visitor);
    return record.result();
  } else {
    return input;
  }
}

}  // namespace stagecraft
