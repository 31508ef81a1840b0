#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <tuple>

#include "stagecraft/core/tensor.hpp"
#include "stagecraft/graph/keys.hpp"

namespace stagecraft {

/// How an operation can share a kernel with its neighbours.
enum class role : std::uint8_t {
  alone,
  linear,     ///< An anchor. It takes in a norm before it, and one each of the last three roles, in order.
  attention,  ///< An anchor. It takes in a head norm and a rotation before it, in that order.
  norm,
  head_norm,
  head_rotation,
  pair_wise,
  element_wise,
  residual,
};

/// What the graph is told can fuse.
struct fusion_rules {
  template <class Op>
  static constexpr role role_of() {
    if constexpr (requires { Op::fusion_role; }) {
      return Op::fusion_role;
    } else {
      return role::alone;
    }
  }
  static constexpr bool is_anchor(role op) { return op == role::linear || op == role::attention; }
  static constexpr bool joins_before(role anchor, role op, role following) {
    if (anchor == role::linear) return op == role::norm && following == anchor;
    return (op == role::head_norm || op == role::head_rotation) && (following == anchor || op < following);
  }
  static constexpr bool joins_after(role anchor, role preceding, role op) {
    return anchor == role::linear && op >= role::pair_wise && op > preceding;
  }
};

/// The base of a model's operations, which run once, at load, to put launches into a plan. Each has
///   lower(plan, inputs...) -> output    to run alone
/// and, by role:
///   describe(plan, input) -> call       an anchor: its work so far
///   emit(plan, call) -> output          an anchor: launches the finished call
///   join(plan, call)                    before an anchor: adds itself to the call
///   join(tail, &inputs...) -> tail      after an anchor: adds itself to the call's epilogue; the input
///                                       that is never stored is null
/// One that has a role, but sometimes cannot play it, says when with `stands_alone(plan)`. One with no role
/// that treats each element alike sets `takes_shares`, and can then read a tensor rank's part of a row.
template <fixed_string Name, role Role, class Output, class... Inputs>
struct model_op : operation<Name, reads<Inputs...>, writes<Output>> {
  static constexpr role fusion_role = Role;
  static constexpr std::string_view output_name = Output::name.view();
  static constexpr std::array<std::string_view, sizeof...(Inputs)> input_names{Inputs::name.view()...};
  using output_type = typename Output::type;

  static auto inputs(const auto& state) { return std::tuple(state.get(key_name<Inputs::name>{})...); }
  static void set_output(auto& state, typename Output::type value) {
    state.set(key_name<Output::name>{}, value);
  }
};

template <fixed_string Name, role Role, fixed_string Output, fixed_string... Inputs>
using tensor_op = model_op<Name, Role, key<Output, tensor>, key<Inputs, tensor>...>;

}  // namespace stagecraft
