#pragma once

#include <array>
#include <boost/hana/basic_tuple.hpp>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/core/error.hpp"
#include "stagecraft/graph/diagnostics.hpp"
#include "stagecraft/graph/keys.hpp"

namespace stagecraft {
namespace detail {

[[noreturn]] inline void fail_on_key(std::string_view owner, std::string_view name,
                                     std::string_view problem) {
  throw error(std::string(owner) + ": key \"" + std::string(name) + "\" " + std::string(problem));
}

/// The single-assignment rules, over cells that are held (`state`) or borrowed (`state_view`).
template <class Owner, template <class> class Cell, class... Uses>
class basic_state {
 public:
  basic_state() = default;
  explicit basic_state(boost::hana::basic_tuple<Cell<typename Uses::type>...> cells) : cells_(cells) {}

  /// Makes a key live. Throws if it is live already.
  template <class Key, class Value>
  void set(Key name, Value&& value) {
    expect_free(name);
    cell<Key::name, access::write>().emplace(std::forward<Value>(value));
  }

  /// Sets several keys. Throws, and sets none, if one is live.
  template <class... Keys, class... Ts>
  void update(named_value<Keys, Ts>... named) {
    (expect_free(Keys{}), ...);
    (set(Keys{}, std::move(named.value)), ...);
  }

  /// The value of a key, or null if it is not live.
  template <class Key>
  [[nodiscard]] const auto* get(Key /*name*/) const {
    const auto& found = contents(boost::hana::at_c<find<Key::name, access::read>()>(cells_));
    return found ? &*found : nullptr;
  }

  /// The value of a key. Throws if it is not live.
  template <class Key>
  const auto& operator[](Key name) const {
    const auto* value = get(name);
    if (value == nullptr) fail_on_key(Owner::name.view(), Key::name.view(), "is missing");
    return *value;
  }

  /// Moves a value out and frees its key. Throws if it is not live.
  template <class Key>
  auto pop(Key /*name*/) {
    auto& found = cell<Key::name, access::consume>();
    if (!found) fail_on_key(Owner::name.view(), Key::name.view(), "is missing");
    auto value = std::move(*found);
    found.reset();
    return value;
  }

  /// Destroys a value and frees its key. Throws if it is not live.
  template <class Key>
  void erase(Key name) {
    pop(name);
  }

  /// Frees every key. Throws, and frees none, unless the live keys are exactly `expected`.
  template <class... Expected>
  void clear(Expected... expected) {
    (static_cast<void>((*this)[expected]), ...);
    const auto check = [](std::string_view name, bool live) {
      if (live && ((name != Expected::name.view()) && ...))
        fail_on_key(Owner::name.view(), name, "is left over");
    };
    (check(Uses::name.view(), cell<Uses::name, access::consume>().has_value()), ...);
    (cell<Uses::name, access::consume>().reset(), ...);
  }

 private:
  static constexpr std::size_t index_of(std::string_view name, access wanted) {
    constexpr std::array<std::string_view, sizeof...(Uses)> names{Uses::name.view()...};
    constexpr std::array<access, sizeof...(Uses)> modes{Uses::mode...};
    for (std::size_t i = 0; i < names.size(); ++i) {
      const bool allowed = modes[i] == wanted || modes[i] == access::any ||
                           (modes[i] == access::consume && wanted == access::read);
      if (allowed && names[i] == name) return i;
    }
    return names.size();
  }

  template <fixed_string Name, access Wanted>
  static constexpr auto find() {
    constexpr std::size_t index = index_of(Name.view(), Wanted);
    if constexpr (index == sizeof...(Uses)) {
      static_cast<void>(sizeof(*faults::select<fault_kind::undeclared, Name, Owner::name>()));
    }
    return index < sizeof...(Uses) ? index : 0;
  }

  template <class Held>
  static auto& contents(Held& held) {
    if constexpr (std::is_pointer_v<Held>) {
      return *held;
    } else {
      return held;
    }
  }

  template <fixed_string Name, access Wanted>
  auto& cell() {
    return contents(boost::hana::at_c<find<Name, Wanted>()>(cells_));
  }

  template <class Key>
  void expect_free(Key /*name*/) {
    if (cell<Key::name, access::write>())
      fail_on_key(Owner::name.view(), Key::name.view(), "is written twice");
  }

  boost::hana::basic_tuple<Cell<typename Uses::type>...> cells_;
};

template <class T>
using borrowed_cell = std::optional<T>*;

template <class Op, class... Uses>
basic_state<Op, borrowed_cell, Uses...> view_over(type_list<Uses...>);

}  // namespace detail

/// A typed, single-assignment store: `state<key<"x", int>, key<"y", std::string>>`.
template <class... Keys>
using state = detail::basic_state<key_name<"state">, std::optional,
                                  detail::key_use<detail::access::any, Keys::name, typename Keys::type>...>;

/// The state as `Op` sees it: only the keys it declares, and only in the way it declares them.
template <class Op>
using state_view = decltype(detail::view_over<Op>(typename Op::uses{}));

}  // namespace stagecraft
