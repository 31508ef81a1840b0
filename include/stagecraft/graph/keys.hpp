#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

#include "stagecraft/core/fixed_string.hpp"

namespace stagecraft {

/// Declares that the key `Name` holds a `T`.
template <fixed_string Name, class T>
struct key {
  using type = T;
  static constexpr auto name = Name;
};

/// A value with the name of a key: `"x"_key = 3`.
template <class Key, class T>
struct named_value {
  using name = Key;
  T value;
};

/// Names a key in an expression: `"x"_key`, or `key_name<Name>{}` in a template. Functions take it
/// as a whole type, because nvcc cannot deduce a string template argument.
template <fixed_string Name>
struct key_name {
  static constexpr auto name = Name;

  template <class T>
  // NOLINTNEXTLINE(misc-unconventional-assign-operator): spells a keyword argument
  constexpr named_value<key_name, std::decay_t<T>> operator=(T&& value) const {
    return {std::forward<T>(value)};
  }
};

inline namespace literals {
template <fixed_string Name>
constexpr key_name<Name> operator""_key() {
  return {};
}
}  // namespace literals

/// Named values that an operation hands to the next, and the input and result of a run:
/// `values{"x"_key = 3, "y"_key = 0.5}`.
template <class... Named>
struct values : Named... {
  template <class Key>
  static constexpr bool has = (std::is_same_v<Key, typename Named::name> || ...);

  constexpr explicit values(Named... named) : Named(std::move(named))... {}

  template <class Key>
  constexpr auto& operator[](Key /*name*/) {
    return select<Key>(this)->value;
  }
  template <class Key>
  constexpr const auto& operator[](Key /*name*/) const {
    return select<Key>(this)->value;
  }

 private:
  template <class Key, class T>
  static constexpr auto* select(named_value<Key, T>* named) {
    return named;
  }
  template <class Key, class T>
  static constexpr auto* select(const named_value<Key, T>* named) {
    return named;
  }
};

namespace detail {

template <class... Ts>
struct type_list {};

template <class... As, class... Bs>
constexpr type_list<As..., Bs...> operator+(type_list<As...> /*first*/, type_list<Bs...> /*second*/) {
  return {};
}

template <class... Lists>
using concat = decltype((type_list<>{} + ... + Lists{}));

/// `any` is the access that a state's owner has.
enum class access : std::uint8_t { read, write, consume, any };

/// One key as one operation uses it.
template <access Access, fixed_string Name, class T>
struct key_use {
  using type = T;
  static constexpr access mode = Access;
  static constexpr auto name = Name;
  static constexpr auto inner_name = Name;
};

}  // namespace detail

/// Keys that an operation looks at and leaves in the state.
template <class... Keys>
struct reads {
  using uses = detail::type_list<detail::key_use<detail::access::read, Keys::name, typename Keys::type>...>;
};

/// Keys that an operation must set.
template <class... Keys>
struct writes {
  using uses = detail::type_list<detail::key_use<detail::access::write, Keys::name, typename Keys::type>...>;
};

/// Keys that an operation takes out of the state, which frees their names.
template <class... Keys>
struct consumes {
  using uses =
      detail::type_list<detail::key_use<detail::access::consume, Keys::name, typename Keys::type>...>;
};

/// The base of every operation: its name, then any of `reads`, `writes` and `consumes`.
template <fixed_string Name, class... Declarations>
struct operation {
  using uses = detail::concat<typename Declarations::uses...>;
  static constexpr auto name = Name;
};

/// An operation's name in profiles and plans: its declared name without a leading `op_`.
template <class Op>
constexpr std::string_view debug_name() {
  constexpr std::string_view name = Op::name.view();
  return name.starts_with("op_") ? name.substr(3) : name;
}

}  // namespace stagecraft
