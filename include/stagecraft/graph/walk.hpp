#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "stagecraft/graph/list.hpp"

/// The one traversal of a list, which running, stepping and lowering share. A visitor has:
///   operation<Entry, Item>(list)  the operation at `Item` of `list`, which is entry `Entry` of the whole
///   junction<Entry>()             a marker at which values move between slots
///   yield()                       a stage ends; it may be one with no operation, as in a repeat of none
///   round(begins)                 optional: a round of a repeat begins or ends
namespace stagecraft::detail {

template <int First, class... Items, class Visitor>
void walk(const operation_list<Items...>& list, Visitor& visitor);

template <int Entry, class In, class Out, class Body, class Visitor>
void walk_node(const repeat_node<In, Out, Body>& node, Visitor& visitor) {
  constexpr int feed = Entry + 1 + count(entries<Body>{});
  visitor.template junction<Entry>();
  for (const Body& body : node.rounds) {
    if constexpr (requires { visitor.round(true); }) visitor.round(true);
    walk<Entry + 1>(body, visitor);
    if constexpr (requires { visitor.round(false); }) visitor.round(false);
    visitor.template junction<feed>();
    visitor.yield();
  }
  visitor.template junction<feed + 1>();
}

template <int Entry, class First, class Second, class Visitor>
void walk_node(const choose_node<First, Second>& node, Visitor& visitor) {
  constexpr int first_feed = Entry + 1 + count(entries<First>{});
  constexpr int second_feed = first_feed + 1 + count(entries<Second>{});
  if (node.take_first) {
    walk<Entry + 1>(node.first, visitor);
    visitor.template junction<first_feed>();
  } else {
    walk<first_feed + 1>(node.second, visitor);
    visitor.template junction<second_feed>();
  }
  visitor.template junction<second_feed + 1>();
}

template <int Entry, std::size_t Index, class Item, class List, class Visitor>
void walk_item([[maybe_unused]] const List& list, [[maybe_unused]] Visitor& visitor) {
  if constexpr (is_marker<Item>) {
    if constexpr (Item::marker_kind == entry_kind::yield) visitor.yield();
  } else if constexpr (count(entries<Item>{}) == 1) {
    visitor.template operation<Entry, Index>(list);
  } else {
    walk_node<Entry>(boost::hana::at_c<Index>(list.items), visitor);
  }
}

template <class... Items>
constexpr int entries_before(std::size_t item) {
  constexpr std::array<int, sizeof...(Items)> sizes{count(entries<Items>{})...};
  int total = 0;
  for (std::size_t i = 0; i < item; ++i) total += sizes[i];
  return total;
}

template <int First, class... Items, class Visitor, std::size_t... Is>
void walk_items([[maybe_unused]] const operation_list<Items...>& list, [[maybe_unused]] Visitor& visitor,
                std::index_sequence<Is...> /*items*/) {
  (walk_item<First + entries_before<Items...>(Is), Is, Items>(list, visitor), ...);
}

template <int First, class... Items, class Visitor>
void walk(const operation_list<Items...>& list, Visitor& visitor) {
  walk_items<First>(list, visitor, std::index_sequence_for<Items...>{});
}

}  // namespace stagecraft::detail
