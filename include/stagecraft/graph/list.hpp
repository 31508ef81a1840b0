#pragma once

#include <boost/hana/basic_tuple.hpp>
#include <cstddef>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "stagecraft/graph/analysis.hpp"
#include "stagecraft/graph/diagnostics.hpp"
#include "stagecraft/graph/keys.hpp"
#include "stagecraft/graph/outline.hpp"

namespace stagecraft {

/// The keys that a block takes from outside.
template <fixed_string... Names>
struct in {
  using links = detail::type_list<detail::link<Names>...>;
};

/// The keys that a block leaves behind.
template <fixed_string... Names>
struct out {
  using links = detail::type_list<detail::link<Names>...>;
};

/// Ends a stage. Between stages another batch may run.
inline constexpr detail::marker<detail::entry_kind::yield, "yield"> yield{};

/// Operations and markers in order, with nested blocks spliced in. Made by `sequence` and `block`.
template <class... Items>
struct operation_list {
  boost::hana::basic_tuple<Items...> items;
};

namespace detail {

/// Stands for a list whose fault has been reported, so that the lists around it stay quiet.
struct faulty_list {};

template <class... Items>
inline constexpr bool any_faulty = (std::is_same_v<Items, faulty_list> || ...);

/// The entries that an item adds to the flattened list.
template <class Item>
struct entries_of {
  using type = type_list<Item>;
};
template <class... Items>
struct entries_of<operation_list<Items...>> {
  using type = concat<typename entries_of<Items>::type...>;
};
template <class Item>
using entries = typename entries_of<Item>::type;

template <std::size_t Index, class... Ts>
std::tuple_element_t<Index, std::tuple<Ts...>> select_type(type_list<Ts...>);
template <std::size_t Index, class Types>
using type_at = decltype(select_type<Index>(Types{}));

template <class Block>
using block_inputs = typename type_at<0, entries<Block>>::uses;
template <class Block>
using block_outputs = typename type_at<count(entries<Block>{}) - 1, entries<Block>>::uses;

template <class Outer, class Inner>
struct renamed_link : Outer {
  static constexpr auto inner_name = Inner::name;
};
template <class... Outer, class... Inner>
type_list<renamed_link<Outer, Inner>...> rename(type_list<Outer...>, type_list<Inner...>);

template <class In, class Out, class Body>
struct repeat_node {
  std::vector<Body> rounds;
};
template <class In, class Out, class Body>
struct entries_of<repeat_node<In, Out, Body>> {
  using links = decltype(rename(typename In::links{}, block_inputs<Body>{}));
  using type =
      concat<type_list<marker<entry_kind::begin_repeat, "repeat", links, count(typename Out::links{})>>,
             entries<Body>,
             type_list<marker<entry_kind::feed, "repeat", block_outputs<Body>>,
                       marker<entry_kind::end, "repeat", typename Out::links>>>;
};

template <class First, class Second>
struct choose_node {
  bool take_first = false;
  First first;
  Second second;
};
template <class First, class Second>
struct entries_of<choose_node<First, Second>> {
  using outputs = block_outputs<First>;
  using feed = type_list<marker<entry_kind::feed, "choose", outputs>>;
  using type =
      concat<type_list<marker<entry_kind::begin_choose, "choose", block_inputs<First>, count(outputs{})>>,
             entries<First>, feed, entries<Second>, feed,
             type_list<marker<entry_kind::end, "choose", outputs>>>;
};

template <class... Entries>
concat<typename Entries::uses...> uses_of(type_list<Entries...>);

/// What the compiler knows about a list.
template <class List>
struct program {
  using entry_types = entries<List>;
  using use_types = decltype(uses_of(entry_types{}));
  static constexpr auto shape = make_outline(entry_types{}, use_types{});
  static constexpr auto facts = analysis(shape);
};

/// Null if the list is sound, else a pointer to the class that reports its first fault. Only a list that is
/// `Whole`, with nothing before it, may not start with a yield.
template <class List, bool Whole>
constexpr auto find_fault() {
  constexpr const auto& facts = program<List>::facts;
  constexpr fault found =
      Whole && facts.leads_with_yield ? fault{fault_kind::empty_stage, "", "(start)"} : facts.first_fault;
  if constexpr (found.kind == fault_kind::clean) {
    return nullptr;
  } else {
    return faults::select<found.kind, fixed_string<found.key.size() + 1>(found.key),
                          fixed_string<found.op.size() + 1>(found.op)>();
  }
}

template <class List, bool Whole>
using fault_of = std::remove_pointer_t<decltype(find_fault<List, Whole>())>;

/// Reports the first fault of a list that is about to run.
template <class List>
constexpr bool can_run() {
  if constexpr (any_faulty<List>) {
    return false;
  } else {
    static_cast<void>(fault_of<List, true>{});
    return std::is_null_pointer_v<fault_of<List, true>>;
  }
}

/// The items that one argument of `sequence` adds.
template <class Item>
type_list<Item> items_of(const Item&);
template <class... Items>
type_list<Items...> items_of(const operation_list<Items...>&);

template <std::size_t Index, class Item>
Item& item_at(Item& item) {
  return item;
}
template <std::size_t Index, class... Items>
auto& item_at(operation_list<Items...>& list) {
  return boost::hana::at_c<Index>(list.items);
}

/// The argument that item `index` of a joined list comes from, and its place there.
template <int... Sizes>
constexpr std::pair<int, int> origin_of(int index) {
  int argument = 0;
  static_cast<void>(((index >= Sizes && (index -= Sizes, ++argument, true)) && ...));
  return {argument, index};
}

/// In one pass, since each list on the way would compile its own moves and destructor.
template <int... Sizes, class... Items, int... Is, class Arguments>
[[gnu::cold]] operation_list<Items...> splice(type_list<Items...> /*items*/,
                                              std::integer_sequence<int, Is...> /*all*/,
                                              [[maybe_unused]] const Arguments& arguments) {
  return {boost::hana::basic_tuple<Items...>(std::move(item_at<origin_of<Sizes...>(Is).second>(
      *boost::hana::at_c<origin_of<Sizes...>(Is).first>(arguments)))...)};
}

template <class... Arguments>
auto join(Arguments&... arguments) {
  using items = concat<decltype(items_of(arguments))...>;
  return splice<count(decltype(items_of(arguments)){})...>(items{},
                                                           std::make_integer_sequence<int, count(items{})>{},
                                                           boost::hana::make_basic_tuple(&arguments...));
}

}  // namespace detail

/// Joins two lists.
template <class... As, class... Bs>
operation_list<As..., Bs...> operator+(operation_list<As...> a, operation_list<Bs...> b) {
  return detail::join(a, b);
}

/// Joins operations, yields and lists, which all share their keys. It is checked as part of a block or a run.
template <class... Items>
auto sequence(Items... items) {
  if constexpr (detail::any_faulty<Items...>) {
    return detail::faulty_list{};
  } else {
    return detail::join(items...);
  }
}

/// A list whose keys are private, except for `In` and `Out`. A fault in it is a compile error here.
template <class In, class Out, class... Items>
auto block(Items... items) {
  using detail::entry_kind;
  if constexpr (detail::any_faulty<Items...>) {
    return detail::faulty_list{};
  } else {
    detail::marker<entry_kind::open, "block", typename In::links> open;
    detail::marker<entry_kind::close, "block", typename Out::links> close;
    using fault = detail::fault_of<decltype(detail::join(open, items..., close)), false>;
    if constexpr (std::is_null_pointer_v<fault>) {
      return detail::join(open, items..., close);
    } else {
      static_cast<void>(fault{});
      return detail::faulty_list{};
    }
  }
}

/// Runs the blocks `make_body(0)` to `make_body(rounds - 1)`, which share one type, and yields after each.
/// `In` and `Out` match the body's inputs and outputs by position. Each round's outputs replace the leading
/// inputs of the next; any further inputs stay the same.
template <class In, class Out, class MakeBody>
[[gnu::cold]] auto repeat(int rounds, MakeBody make_body) {
  using body = std::invoke_result_t<MakeBody&, int>;
  if constexpr (detail::any_faulty<body>) {
    return detail::faulty_list{};
  } else {
    static_assert(detail::program<body>::facts.is_block, "stagecraft: the body of a repeat must be a block");
    constexpr int inputs = count(typename In::links{});
    constexpr int outputs = count(typename Out::links{});
    static_assert(
        inputs == count(detail::block_inputs<body>{}) && outputs == count(detail::block_outputs<body>{}) &&
            outputs <= inputs,
        "stagecraft: a repeat needs its body's number of inputs and outputs, and an input per output");
    detail::repeat_node<In, Out, body> node;
    for (int round = 0; round < rounds; ++round) node.rounds.push_back(make_body(round));
    return node;
  }
}

/// Runs the block `first` if `take_first`, else `second`. Both are compiled, and have the same inputs and
/// outputs.
template <class First, class Second>
auto choose(bool take_first, First first, Second second) {
  if constexpr (detail::any_faulty<First, Second>) {
    return detail::faulty_list{};
  } else {
    static_assert(detail::program<First>::facts.is_block && detail::program<Second>::facts.is_block,
                  "stagecraft: the arms of a choice must be blocks");
    static_assert(std::is_same_v<detail::block_inputs<First>, detail::block_inputs<Second>> &&
                      std::is_same_v<detail::block_outputs<First>, detail::block_outputs<Second>>,
                  "stagecraft: the arms of a choice must have the same inputs and outputs");
    return detail::choose_node<First, Second>{take_first, std::move(first), std::move(second)};
  }
}

}  // namespace stagecraft
