#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <typeindex>
#include <utility>
#include <vector>

#include "stagecraft/dispatch/bound_kernel.hpp"
#include "stagecraft/dispatch/target.hpp"

namespace stagecraft {

/// Describes a user's kernel for an operation.
struct implementation {
  std::string op;
  std::string name;
  std::function<bool(const target&)> condition = {};  ///< Asked once, at load.
  /// Further back ends that it serves, by name. A `native` kernel can serve any, on copies.
  std::vector<std::string> extra_keys = {};
};

struct offered_kernel : implementation {
  std::string_view key;
  std::type_index step;
  std::type_index call;
  std::function<bound_kernel(const void*)> bind;
};

/// What the registrar chooses from. The lists name operations, as "attention", or implementations, as
/// "cuda_attention". An operation that is left with no implementation runs as its native twin.
struct op_choices {
  std::vector<std::string> include = {};  ///< If it names any, only these register, even if excluded.
  std::vector<std::string> exclude = {};
  std::vector<std::string> patched = {};  ///< Operations that keep the kernels they were compiled with.
  std::vector<offered_kernel> kernels = {};
  bool compile_mode = false;

  /// Offers `kernel(call, step)` or `kernel(call, batch)` for the operation's `Call`. The last offer wins.
  template <class Backend, class Call, class Kernel>
  void add(implementation about, Kernel kernel) {
    kernels.push_back({std::move(about), Backend::name, step_of<Backend>(), typeid(Call),
                       [kernel = std::move(kernel)](const void* call) {
                         return bind_call<typename Backend::step>(*static_cast<const Call*>(call), kernel);
                       }});
  }

  /// A custom operation then runs its portable form, which can fuse, in place of a kernel of its own.
  void enter_compile_mode() { compile_mode = true; }
  void leave_compile_mode() { compile_mode = false; }
};

/// What the registrar chose.
struct registration {
  std::vector<std::string> implementations = {};
  std::vector<std::string> ops = {};       ///< The operation of each implementation.
  std::vector<std::string> excluded = {};  ///< The user's exclusions, then the vendor's.
  std::vector<std::string> on_host = {};   ///< Operations that run as their twins, on copies.
  std::string_view vendor = {};
  std::string_view device = {};
};

class plan_builder;

/// Lowers other operations where a key is written, and gives their result to the key's readers. Made by
/// `insert_ops` and `replace_ops`.
struct model_edit {
  std::string_view key;
  std::vector<int> layers;  ///< Empty means wherever the key is written, and -1 outside the layers.
  std::vector<std::string_view> inputs;
  std::function<tensor(plan_builder&, int layer, std::span<const tensor> inputs)> lower;
};

}  // namespace stagecraft
