#pragma once

#include <utility>

#include "stagecraft/graph/list.hpp"
#include "stagecraft/ops/identity.hpp"

namespace stagecraft {

/// Runs `step`, which makes Out from In, only if `wanted`. Otherwise Out is In.
template <fixed_string In, fixed_string Out, class Step>
auto when(bool wanted, Step step) {
  return choose(wanted, block<in<In>, out<Out>>(std::move(step)),
                block<in<In>, out<Out>>(identity<In, Out>()));
}

}  // namespace stagecraft
