#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/weight_loader.hpp"
#include "stagecraft/dispatch/plan_builder.hpp"
#include "stagecraft/engine/load_options.hpp"

namespace stagecraft {

/// A family's list for one config and one back end, with its types erased.
struct model_definition {
  std::string_view family;
  tensor_names names;
  int vocab_size = 0;
  int max_positions = 0;
  backend_facts backend;
  std::function<void(plan_builder&)> lower;
  std::function<model_definition()> twin = {};  ///< The same list for `native`, if the build has it.
};

/// A lowering that only lists a model's operations and weights.
struct model_survey {
  routing rules;
  resources memory;
  std::vector<routed_op> ops;

  [[gnu::cold]] model_survey(const model_definition& definition, const target& device,
                             const load_options& options, regime kind = {})
      : rules{definition.backend, options.ops, options.edits}, memory(device, {1, 1, 1, 1, 64}) {
    plan discarded;
    resources twin = memory;
    plan_builder builder(discarded, memory, twin, kind, rules, {}, {});
    definition.lower(builder);
    ops = builder.finish();
  }
};

/// The type in which a checkpoint holds the model's matrices. Any valid `device` will do.
[[gnu::cold]] inline element_type stored_type(const model_definition& definition, const tensor_source& source,
                                              const target& device, const load_options& options) {
  for (const auto& [request, view] : model_survey(definition, device, options).memory.weights_to_load()) {
    if (request.layout != weight_layout::vector)
      return weight_loader(source, definition.names).stored_type(request.parts.front().name);
  }
  return device.type;
}

}  // namespace stagecraft
