#pragma once

#include <cstddef>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "stagecraft/core/fixed_string.hpp"
#include "stagecraft/graph/analysis.hpp"

// nvcc prints a string template argument as numbers, but its front end prints the text passed to this
// function in a constant expression. The hook is unofficial; the must-fail tests pin it.
#if defined(__NVCC__) && __CUDACC_VER_MAJOR__ >= 13
#define STAGECRAFT_REPORTS_TEXT
namespace std {
constexpr void __report_constexpr_value(const char* /*text*/) {}
}  // namespace std
#endif

/// Each fault of a list is a class template, so that the compiler prints the key and the operation.
namespace stagecraft::faults {

/// clang prints a string template argument as numbers, but these as letters.
template <char...>
struct letters;
template <fixed_string Name, std::size_t... Is>
letters<Name.text[Is]...>* spell(std::index_sequence<Is...>);
template <fixed_string Name>
using spelled = decltype(spell<Name>(std::make_index_sequence<sizeof(Name.text) - 1>{}));

template <class>
inline constexpr bool never = false;

template <fixed_string Key, fixed_string Op>
struct key_written_twice {
  static_assert(never<spelled<Key>>,
                "stagecraft: a live key is written twice; pick a new name, or consume it first");
};

template <fixed_string Key, fixed_string Op>
struct key_missing {
  static_assert(never<spelled<Key>>,
                "stagecraft: a missing key is read; write it earlier, or add it to in<>");
};

template <fixed_string Key, fixed_string Op>
struct key_has_another_type {
  static_assert(never<spelled<Key>>,
                "stagecraft: a key is used with two types; declare the same one everywhere");
};

template <fixed_string Key, fixed_string Op>
struct key_left_over {
  static_assert(never<spelled<Key>>, "stagecraft: a key is left over; read it, or add it to out<>");
};

template <fixed_string Key, fixed_string Op>
struct key_is_borrowed {
  static_assert(never<spelled<Key>>,
                "stagecraft: repeat and choose only borrow an outer key; read it instead");
};

template <fixed_string Key, fixed_string Op>
struct key_not_declared {
  static_assert(never<spelled<Key>>,
                "stagecraft: this use of the key is not declared; see reads, writes and consumes");
};

template <fixed_string Op>
struct empty_stage_after {
  static_assert(never<spelled<Op>>, "stagecraft: a stage is empty; remove the leading or doubled yield");
};

#ifdef STAGECRAFT_REPORTS_TEXT
template <fixed_string Key, fixed_string Op>
constexpr bool print_names() {
  char text[sizeof(Key) + sizeof(Op) + 16] = {};
  std::size_t size = 0;
  for (const std::string_view part : {std::string_view(sizeof(Key) > 1 ? "key " : ""), Key.view(),
                                      std::string_view(sizeof(Key) > 1 ? ", op " : "op "), Op.view()}) {
    for (const char character : part) text[size++] = character;
  }
  std::__report_constexpr_value(text);
  return true;
}
#endif

/// The class whose instantiation reports a fault.
template <detail::fault_kind Kind, fixed_string Key, fixed_string Op>
constexpr auto* select() {
  using enum detail::fault_kind;
#ifdef STAGECRAFT_REPORTS_TEXT
  static_assert(print_names<Key, Op>());
#endif
  if constexpr (Kind == written_twice) return static_cast<key_written_twice<Key, Op>*>(nullptr);
  if constexpr (Kind == missing) return static_cast<key_missing<Key, Op>*>(nullptr);
  if constexpr (Kind == wrong_type) return static_cast<key_has_another_type<Key, Op>*>(nullptr);
  if constexpr (Kind == left_over) return static_cast<key_left_over<Key, Op>*>(nullptr);
  if constexpr (Kind == borrowed) return static_cast<key_is_borrowed<Key, Op>*>(nullptr);
  if constexpr (Kind == undeclared) return static_cast<key_not_declared<Key, Op>*>(nullptr);
  if constexpr (Kind == empty_stage) return static_cast<empty_stage_after<Op>*>(nullptr);
}

}  // namespace stagecraft::faults
