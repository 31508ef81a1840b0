#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/dispatch/routing.hpp"

namespace stagecraft {

/// Decides, once, which implementation each of a model's operations runs.
class registrar {
 public:
  [[gnu::cold]] registrar(const routing& rules, const target& device, std::span<const routed_op> model,
                          const observer& events)
      : backend_(rules.backend), choices_(rules.choices) {
    report_ = {.excluded = choices_.exclude, .vendor = backend_.vendor, .device = backend_.name};
    for (const std::string_view name : backend_.unused_ops) report_.excluded.emplace_back(name);
    std::vector<std::string> ops;
    std::vector<std::string> names;
    for (const routed_op& op : model) {
      if (has(ops, op.name)) continue;
      ops.emplace_back(op.name);
      names.push_back(fmt::format("{}_{}", backend_.name, op.name));
      if (has_kernels(op) && selects(op.name, names.back())) enter(op.name, names.back(), -1);
    }
    for (std::size_t i = 0; i < choices_.kernels.size(); ++i) {
      const offered_kernel& offer = choices_.kernels[i];
      names.push_back(offer.name);
      try {
        if (accepts(offer, device, model)) enter(offer.op, offer.name, static_cast<int>(i));
      } catch (const std::exception& problem) {
        events.warn(fmt::format("{} is not registered: {}", offer.name, problem.what()));
      }
    }
    for (const std::vector<std::string>* list : {&choices_.include, &choices_.exclude, &choices_.patched}) {
      for (const std::string& name : *list) {
        if (!has(ops, name) && !has(names, name))
          events.warn(fmt::format("no operation or implementation is named \"{}\"; the operations are {}",
                                  name, fmt::join(ops, ", ")));
      }
    }
    if (!choices_.include.empty() && report_.ops.empty())
      events.warn("the include list selects nothing, so every operation runs as its native twin");
  }

  [[nodiscard]] const registration& report() const { return report_; }

  /// Sets where each operation runs. One whose result nothing reads, after an edit, is dropped.
  [[gnu::cold]] void route(std::span<routed_op> model) {
    std::vector<char> is_read(model.size());
    for (std::size_t i = model.size(); i-- > 0;) {
      routed_op& op = model[i];
      if (op.writes_tensor && is_read[i] == 0) {
        op.runs = routed_op::place::dropped;
        continue;
      }
      for (const int source : op.sources) is_read[source] = 1;
      if (!needs_twin(op)) continue;
      require(backend_.falls_back_to_native, "{} is left with no implementation, and {} has no fallback",
              op.name, backend_.name);
      op.runs = routed_op::place::twin;
      if (!has(report_.on_host, op.name)) report_.on_host.emplace(report_.on_host.begin(), op.name);
    }
  }

 private:
  static bool has(const std::vector<std::string>& names, std::string_view name) {
    return std::find(names.begin(), names.end(), name) != names.end();
  }

  static bool has_kernels(const routed_op& op) {
    return std::ranges::all_of(op.requests, [](const kernel_request& one) { return one.own != nullptr; });
  }

  static bool launches(const routed_op& op, const offered_kernel& offer) {
    return op.name == offer.op && std::ranges::any_of(op.requests, [&](const kernel_request& one) {
             return one.call == offer.call;
           });
  }

  [[nodiscard]] bool selects(std::string_view op, std::string_view name) const {
    if (has(choices_.patched, op)) return false;
    if (!choices_.include.empty()) return has(choices_.include, op) || has(choices_.include, name);
    return !has(report_.excluded, op) && !has(report_.excluded, name);
  }

  /// Throws if the kernel is meant for this model but cannot serve it.
  [[nodiscard]] bool accepts(const offered_kernel& offer, const target& device,
                             std::span<const routed_op> model) const {
    if (offer.key != backend_.name && !has(offer.extra_keys, backend_.name)) return false;
    if (!selects(offer.op, offer.name) || (offer.condition && !offer.condition(device))) return false;
    require(
        offer.step == backend_.step || offer.step == step_of<native>() || backend_.step == step_of<dry_run>(),
        "a kernel for {} cannot run on {}", offer.key, backend_.name);
    require(std::ranges::any_of(model, [&](const routed_op& op) { return launches(op, offer); }),
            "the model has no operation \"{}\" that makes its call", offer.op);
    return true;
  }

  void enter(std::string_view op, const std::string& name, int offer) {
    report_.ops.emplace_back(op);
    report_.implementations.push_back(name);
    if (offer >= 0) offers_.push_back(offer);
  }

  /// Also notes the user's kernel that the operation runs, if any.
  bool needs_twin(routed_op& op) const {
    for (const int offer : offers_) {
      if (launches(op, choices_.kernels[offer])) op.replacement = offer;
    }
    if (backend_.name == native::name) return false;
    if (op.replacement >= 0) {
      const offered_kernel& offer = choices_.kernels[op.replacement];
      return offer.step != backend_.step && offer.step == step_of<native>();
    }
    return !has_kernels(op) || !(has(choices_.patched, op.name) ||
                                 selects(op.name, fmt::format("{}_{}", backend_.name, op.name)));
  }

  const backend_facts& backend_;
  const op_choices& choices_;
  registration report_;
  std::vector<int> offers_;
};

}  // namespace stagecraft
