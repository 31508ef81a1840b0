#pragma once

#include <boost/hana/basic_tuple.hpp>
#include <optional>
#include <type_traits>
#include <utility>

#include "stagecraft/graph/list.hpp"
#include "stagecraft/graph/state.hpp"

namespace stagecraft::detail {

/// Calls `body(std::integral_constant<int, i>{})` for each `i` from `First` up to `End`.
template <int First, int End, class Body>
void for_constants([[maybe_unused]] Body body) {
  if constexpr (First < End) {
    body(std::integral_constant<int, First>{});
    for_constants<First + 1, End>(body);
  }
}

/// The type of an input that nothing reads.
struct unread {};

template <class Program, int Type>
struct type_of_use {
  using type = typename type_at<Type, typename Program::use_types>::type;
};
template <class Program>
struct type_of_use<Program, none> {
  using type = unread;
};

template <class Program, int Slot>
using slot_type = typename type_of_use<Program, Program::facts.slots[Slot].type>::type;

template <class Program, int... Slots>
boost::hana::basic_tuple<std::optional<slot_type<Program, Slots>>...> cells_of(
    std::integer_sequence<int, Slots...>);

/// The state of one run of a checked list: a cell for every value that the list writes.
template <class List>
class frame {
  using info = program<List>;

 public:
  template <int Entry>
  using entry_type = type_at<Entry, typename info::entry_types>;

  /// Takes the inputs of a block.
  template <class Values>
  void take_inputs(Values& inputs) {
    for_constants<0, info::shape.entries[0].end_use>([&]<int Use>(std::integral_constant<int, Use>) {
      using name = key_name<type_at<Use, typename info::use_types>::name>;
      if constexpr (!Values::template has<name>) {
        static_cast<void>(sizeof(*faults::select<fault_kind::missing, name::name, "(start)">()));
      } else if constexpr (info::facts.slots[info::facts.uses[Use].slot].type != none) {
        used_cell<Use>().emplace(std::move(inputs[name{}]));
      }
    });
  }

  /// Gives up the outputs of a block.
  auto give_outputs() { return give(block_outputs<List>{}, uses_at<last_entry()>()); }

  template <int Entry>
  state_view<entry_type<Entry>> view() {
    return view_of<Entry>(uses_at<Entry>());
  }

  /// Ends an operation: checks that it wrote what it declared, and destroys what nothing will read again.
  template <int Entry>
  void finish() {
    for_constants<info::shape.entries[Entry].first_use, info::shape.entries[Entry].end_use>(
        [&]<int Use>(std::integral_constant<int, Use>) {
          constexpr use_outline use = info::shape.uses[Use];
          if (use.mode == access::write && !used_cell<Use>()) {
            fail_on_key(entry_type<Entry>::name.view(), use.name, "is declared but was not written");
          }
        });
    release<Entry>();
  }

  /// Destroys the inputs of `Entry` that nothing will read again.
  template <int Entry>
  void release() {
    for_constants<info::shape.entries[Entry].first_use, info::shape.entries[Entry].end_use>(
        [&]<int Use>(std::integral_constant<int, Use>) {
          release_slot<Entry, info::facts.uses[Use].slot>();
        });
  }

  /// Carries values into, round or out of a repeat or choice.
  template <int Entry>
  void junction() {
    constexpr entry_outline entry = info::shape.entries[Entry];
    transfer<Entry, entry.first_use>(uses_at<Entry>());
    if constexpr (entry.kind == entry_kind::end) {
      for_constants<0, info::facts.slot_count>(
          [&]<int Slot>(std::integral_constant<int, Slot>) { release_slot<Entry, Slot>(); });
    }
  }

 private:
  static constexpr int last_entry() { return count(typename info::entry_types{}) - 1; }

  template <int Entry>
  static constexpr auto uses_at() {
    return std::make_integer_sequence<int, count(typename entry_type<Entry>::uses{})>{};
  }

  template <int Use>
  auto& used_cell() {
    return boost::hana::at_c<info::facts.uses[Use].slot>(cells_);
  }

  template <int Entry, int... Is>
  state_view<entry_type<Entry>> view_of(std::integer_sequence<int, Is...> /*uses*/) {
    return state_view<entry_type<Entry>>(
        boost::hana::make_basic_tuple(&used_cell<info::shape.entries[Entry].first_use + Is>()...));
  }

  template <class... Links, int... Is>
  auto give(type_list<Links...> /*outputs*/, std::integer_sequence<int, Is...> /*uses*/) {
    [[maybe_unused]] constexpr int first = info::shape.entries[last_entry()].first_use;
    return values((key_name<Links::name>{} = std::move(used_cell<first + Is>().value()))...);
  }

  template <int Entry, int Slot>
  void release_slot() {
    if constexpr (info::facts.slots[Slot].last_use == Entry) boost::hana::at_c<Slot>(cells_).reset();
  }

  static constexpr int uses_of_slot(int entry, int slot) {
    int found = 0;
    for (int use = info::shape.entries[entry].first_use; use < info::shape.entries[entry].end_use; ++use) {
      found += static_cast<int>(info::facts.uses[use].slot == slot);
    }
    return found;
  }

  /// The value that `Use` carries on: moved if this is its last use, else copied.
  template <int Entry, int Use>
  auto depart() {
    constexpr use_facts use = info::facts.uses[Use];
    if constexpr (use.target == none) {
      return unread{};
    } else if constexpr ((info::facts.slots[use.slot].last_use == Entry &&
                          uses_of_slot(Entry, use.slot) == 1) ||
                         info::shape.entries[Entry].kind == entry_kind::end) {
      return std::exchange(used_cell<Use>(), std::nullopt);
    } else {
      return used_cell<Use>();
    }
  }

  template <int Use, class Cell>
  void arrive([[maybe_unused]] Cell& cell) {
    if constexpr (info::facts.uses[Use].target != none) {
      boost::hana::at_c<info::facts.uses[Use].target>(cells_) = std::move(cell);
    }
  }

  /// All values leave before any arrives, since a round may permute them.
  template <int Entry, int First, int... Is>
  void transfer(std::integer_sequence<int, Is...> /*uses*/) {
    [[maybe_unused]] auto moving = boost::hana::make_basic_tuple(depart<Entry, First + Is>()...);
    (arrive<First + Is>(boost::hana::at_c<Is>(moving)), ...);
  }

  decltype(cells_of<info>(std::make_integer_sequence<int, info::facts.slot_count>{})) cells_;
};

}  // namespace stagecraft::detail
