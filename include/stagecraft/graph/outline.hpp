#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "stagecraft/graph/keys.hpp"

/// A list's types, restated as plain constants that a constexpr loop can check.
namespace stagecraft::detail {

inline constexpr int none = -1;

enum class entry_kind : std::uint8_t {
  operation,
  yield,
  open,          ///< A block starts; its uses are its inputs.
  close,         ///< A block ends; its uses are its outputs.
  begin_repeat,  ///< Its uses pair each outer input with the body's name for it.
  begin_choose,
  feed,  ///< A repeated body or an arm has ended; its uses are that block's outputs.
  end,   ///< A repeat or choice is over; its uses are its outputs.
};

/// A key that crosses the edge of a block. Its type follows from the operations that use it.
template <fixed_string Name>
struct link : key_use<access::read, Name, void> {};

/// An entry that is not an operation. `Outputs` is the number of values that a repeat or choice gives.
template <entry_kind Kind, fixed_string Name, class Links = type_list<>, int Outputs = 0>
struct marker {
  using uses = Links;
  static constexpr entry_kind marker_kind = Kind;
  static constexpr auto name = Name;
  static constexpr int outputs = Outputs;
};

template <class Entry>
concept is_marker = requires { Entry::marker_kind; };

struct use_outline {
  std::string_view name;
  std::string_view inner_name;
  access mode = access::read;
  int type = none;  ///< The index of the first use with the same type; `none` for a link.
};

struct entry_outline {
  entry_kind kind = entry_kind::operation;
  std::string_view name;
  int outputs = 0;
  int first_use = 0;
  int end_use = 0;
};

template <std::size_t Entries, std::size_t Uses>
struct outline {
  std::array<entry_outline, Entries> entries;
  std::array<use_outline, Uses> uses;
};

template <class... Ts>
constexpr int count(type_list<Ts...> /*types*/) {
  return sizeof...(Ts);
}

template <class T, class... Uses>
constexpr int first_use_of_type() {
  int index = 0;
  static_cast<void>(((std::is_same_v<T, typename Uses::type> || (++index, false)) || ...));
  return std::is_void_v<T> ? none : index;
}

template <class Entry>
constexpr entry_outline outline_entry(int& next_use) {
  entry_outline entry{.name = Entry::name.view(), .first_use = next_use};
  if constexpr (is_marker<Entry>) {
    entry.kind = Entry::marker_kind;
    entry.outputs = Entry::outputs;
  }
  next_use += count(typename Entry::uses{});
  entry.end_use = next_use;
  return entry;
}

template <class... Entries, class... Uses>
constexpr auto make_outline(type_list<Entries...> /*entries*/, type_list<Uses...> /*uses*/) {
  [[maybe_unused]] int next_use = 0;
  return outline<sizeof...(Entries), sizeof...(Uses)>{
      {outline_entry<Entries>(next_use)...},
      {use_outline{Uses::name.view(), Uses::inner_name.view(), Uses::mode,
                   first_use_of_type<typename Uses::type, Uses...>()}...}};
}

}  // namespace stagecraft::detail
