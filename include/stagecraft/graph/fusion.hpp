#pragma once

#include <array>
#include <cstddef>
#include <tuple>
#include <utility>

#include "stagecraft/graph/frame.hpp"
#include "stagecraft/graph/walk.hpp"

/// Finds the groups of neighbouring operations that can be one kernel, and walks a list group by group.
///
/// `Rules` says what can fuse:
///   role_of<Op>()                          any comparable constant
///   is_anchor(role)
///   joins_before(anchor, role, following)  may `role` run inside `anchor`, just before `following`?
///   joins_after(anchor, preceding, role)   may `role` run inside `anchor`, just after `preceding`?
/// Two operations fuse only within a stage, and only if the second is the sole reader of all the first
/// writes, so that nothing misses the store that is skipped. The edges of blocks do not matter.
namespace stagecraft {
namespace detail {

/// The entries of an operation's group. All three are the operation itself if it runs alone.
struct group_span {
  int first = none;
  int anchor = none;
  int last = none;
};

template <class Program>
constexpr int neighbour(int entry, int direction) {
  const auto& all = Program::shape.entries;
  for (int i = entry + direction; i >= 0 && i < static_cast<int>(all.size()); i += direction) {
    if (all[i].kind == entry_kind::operation) return i;
    if (all[i].kind != entry_kind::open && all[i].kind != entry_kind::close) break;
  }
  return none;
}

template <class Program>
constexpr bool feeds_only(int writer, int reader) {
  const entry_outline& entry = Program::shape.entries[writer];
  int written = 0;
  for (int use = entry.first_use; use < entry.end_use; ++use) {
    if (Program::shape.uses[use].mode != access::write) continue;
    const slot_facts& slot = Program::facts.slots[Program::facts.uses[use].slot];
    if (slot.readers != 1 || slot.last_use != reader) return false;
    ++written;
  }
  return written == 1;
}

template <class Rules, class Program, class... Entries>
constexpr auto find_groups(type_list<Entries...> /*entries*/) {
  const std::array roles{Rules::template role_of<Entries>()...};
  constexpr int size = sizeof...(Entries);
  std::array<group_span, size> groups{};
  for (int i = 0; i < size; ++i) groups[i] = {i, i, i};
  int taken = none;
  for (int anchor = 0; anchor < size; ++anchor) {
    if (anchor <= taken || !Rules::is_anchor(roles[anchor])) continue;
    group_span group = groups[anchor];
    for (int op = neighbour<Program>(anchor, -1); op > taken; op = neighbour<Program>(op, -1)) {
      if (!feeds_only<Program>(op, group.first)) break;
      if (!Rules::joins_before(roles[anchor], roles[op], roles[group.first])) break;
      group.first = op;
    }
    for (int op = neighbour<Program>(anchor, 1); op != none; op = neighbour<Program>(op, 1)) {
      if (!feeds_only<Program>(group.last, op)) break;
      if (!Rules::joins_after(roles[anchor], roles[group.last], roles[op])) break;
      group.last = op;
    }
    for (int i = group.first; i <= group.last; ++i) groups[i] = group;
    taken = group.last;
  }
  return groups;
}

/// An operation with its view of the state.
template <class Op>
struct member {
  const Op& op;
  state_view<Op> state;
};

template <class Rules, class List, class Lowerer>
class lowering_visitor {
  using info = program<List>;
  static constexpr auto groups = find_groups<Rules, info>(entries<List>{});

 public:
  lowering_visitor(frame<List>& values, Lowerer& lowerer) : frame_(values), lowerer_(lowerer) {}

  template <int Entry, std::size_t Item, class Items>
  void operation([[maybe_unused]] const Items& list) {
    constexpr group_span group = groups[Entry];
    constexpr int offset = Entry - static_cast<int>(Item);
    if constexpr (group.first == group.last) {
      lowerer_.alone(member_at<Entry, offset>(list));
      frame_.template finish<Entry>();
    } else if constexpr (Entry == group.last) {
      lowerer_.fused(members<group.first, group.anchor, offset>(list), member_at<group.anchor, offset>(list),
                     members<group.anchor + 1, group.last + 1, offset>(list));
      for_constants<group.first, Entry>(
          [&]<int Earlier>(std::integral_constant<int, Earlier>) { frame_.template release<Earlier>(); });
      frame_.template finish<Entry>();
    }
  }
  template <int Entry>
  void junction() {
    frame_.template junction<Entry>();
  }
  void yield() { lowerer_.yield(); }
  void round([[maybe_unused]] bool begins) {
    if constexpr (requires { lowerer_.round(begins); }) lowerer_.round(begins);
  }

 private:
  template <int Entry, int Offset, class Items>
  auto member_at(const Items& list) {
    return member<type_at<Entry, entries<List>>>{boost::hana::at_c<Entry - Offset>(list.items),
                                                 frame_.template view<Entry>()};
  }

  template <int First, int End, int Offset, class Items, class... Found>
  auto members(const Items& list, Found... found) {
    if constexpr (First == End) {
      return std::tuple<Found...>(found...);
    } else if constexpr (info::shape.entries[First].kind == entry_kind::operation) {
      return members<First + 1, End, Offset>(list, found..., member_at<First, Offset>(list));
    } else {
      return members<First + 1, End, Offset>(list, found...);
    }
  }

  frame<List>& frame_;
  Lowerer& lowerer_;
};

}  // namespace detail

/// Walks a block from `input` to its outputs, which it returns, and leaves the work to `lowerer`:
///   alone(member)                  an operation in no group; a member is {op, state}
///   fused(before, anchor, after)   a group, as two tuples of members round its anchor. It must write the
///   last
///                                  member's keys, and may do so by running any of the members alone.
///   yield()                        a stage ends
///   round(begins)                  optional: a round of a repeat begins or ends
template <class Rules, class Block, class Input, class Lowerer>
auto lower([[maybe_unused]] const Block& list, [[maybe_unused]] Input input,
           [[maybe_unused]] Lowerer& lowerer) {
  if constexpr (detail::can_run<Block>()) {
    static_assert(detail::program<Block>::facts.is_block, "stagecraft: only a block can be lowered");
    detail::frame<Block> frame;
    frame.take_inputs(input);
    detail::lowering_visitor<Rules, Block, Lowerer> visitor(frame, lowerer);
    detail::walk<0>(list, visitor);
    return frame.give_outputs();
  }
}

}  // namespace stagecraft
