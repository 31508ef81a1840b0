#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <typeindex>
#include <vector>

#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/dispatch/op_choices.hpp"

namespace stagecraft {

/// One launch that an operation asks for.
struct kernel_request {
  std::string_view name;
  std::type_index call;
  binder own;   ///< Null if the back end has no kernel for it.
  binder twin;  ///< Null if only a build of `native` has one.
};

/// What a first, unfused lowering learns of an operation, and where it is then sent.
struct routed_op {
  enum class place : std::uint8_t { own, twin, dropped };

  std::string_view name;
  std::vector<kernel_request> requests = {};
  std::vector<int> sources = {};  ///< The operations whose tensors it reads.
  bool writes_tensor = false;
  element_type type = element_type::f32;  ///< Of that tensor.
  int layer = -1;
  bool is_summed = false;  ///< Over the tensor ranks.

  place runs = place::own;
  int replacement = -1;  ///< Among the kernels that the user offers.
};

/// All that decides a model's plans, beside its list.
struct routing {
  backend_facts backend;
  op_choices choices = {};
  std::vector<model_edit> edits = {};
  model_share share = {};
  int layers = 0;                                ///< Of the whole model, once it has been surveyed.
  std::map<std::type_index, binder> twins = {};  ///< From a build of `native`, by the type of the call.
};

}  // namespace stagecraft
