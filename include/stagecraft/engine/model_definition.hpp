#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/tensor_names.hpp"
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
  bool extrapolates = false;                    ///< Whether a user may ask for more than `max_positions`.
  std::function<model_definition()> twin = {};  ///< The same list for `native`, if the build has it.
};

/// A lowering that only lists a model's operations and weights.
struct model_survey {
  routing rules;
  resources memory;
  std::vector<routed_op> ops;

  [[gnu::cold]] model_survey(const model_definition& definition, const target& device,
                             const load_options& options, regime kind = {})
      : rules{definition.backend, options.ops, options.edits, options.share},
        memory(device, {1, 1, 1, 1, 64}) {
    plan discarded;
    resources twin = memory;
    plan_builder builder(discarded, memory, twin, kind, rules, {}, {});
    definition.lower(builder);
    ops = builder.finish();
  }
};

/// The type in which a checkpoint holds the model's matrices, whatever a user has added. Any valid `device`
/// will do.
[[gnu::cold]] inline element_type stored_type(const model_definition& definition, const tensor_source& source,
                                              const target& device, const load_options& options) {
  for (const auto& [request, view] : model_survey(definition, device, {}).memory.weights_to_load()) {
    const std::string name = definition.names.find(source, request.parts.front().name);
    const auto has = [&](const auto& extra) { return extra->contains(name); };
    if (request.layout != weight_layout::vector && source.contains(name) && !source.is_quantized(name) &&
        std::ranges::none_of(options.extra_weights, has))
      return source.info(name).type;
  }
  return device.type;
}

}  // namespace stagecraft
