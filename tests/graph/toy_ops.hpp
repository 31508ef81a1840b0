#pragma once

#include "stagecraft/graph/list.hpp"

namespace toy {

using stagecraft::fixed_string;
using stagecraft::key;
using stagecraft::key_name;

template <fixed_string Out, class T = int>
struct constant : stagecraft::operation<"constant", stagecraft::writes<key<Out, T>>> {
  explicit constant(T number = {}) : value(number) {}
  void operator()(auto& state) const { state.set(key_name<Out>{}, value); }
  T value;
};

/// Out = In * factor + offset
template <fixed_string In, fixed_string Out>
struct affine
    : stagecraft::operation<"affine", stagecraft::reads<key<In, int>>, stagecraft::writes<key<Out, int>>> {
  explicit affine(int times = 1, int plus = 0) : factor(times), offset(plus) {}
  void operator()(auto& state) const {
    state.set(key_name<Out>{}, (state[key_name<In>{}] * factor) + offset);
  }
  int factor;
  int offset;
};

template <fixed_string A, fixed_string B, fixed_string Out>
struct sum : stagecraft::operation<"sum", stagecraft::reads<key<A, int>, key<B, int>>,
                                   stagecraft::writes<key<Out, int>>> {
  void operator()(auto& state) const {
    state.set(key_name<Out>{}, state[key_name<A>{}] + state[key_name<B>{}]);
  }
};

template <fixed_string In, fixed_string Out>
struct negate_in_place
    : stagecraft::operation<"negate", stagecraft::consumes<key<In, int>>, stagecraft::writes<key<Out, int>>> {
  void operator()(auto& state) const { state.set(key_name<Out>{}, -state.pop(key_name<In>{})); }
};

}  // namespace toy
