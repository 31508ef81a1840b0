#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/checkpoint/weight_loader.hpp"
#include "stagecraft/dispatch/resources.hpp"

namespace stagecraft {

/// Reads what a model's plans asked of a checkpoint.
class model_weights : public weight_loader {
 public:
  model_weights(const tensor_source& source, tensor_names names)
      : weight_loader(source, names), tables_(source), table_names_(names) {}

  /// Throws unless the checkpoint has every tensor, in its shape. Reads no data.
  [[gnu::cold]] void check_all(const resources& memory) const {
    for (const auto& [request, view] : memory.weights_to_load()) check(request);
    for (const auto& [request, offset] : memory.tables()) {
      const std::vector<std::int64_t> shape = tables_.info(name_of_table(request)).shape;
      require(shape == request.shape, "tensor {} has shape [{}]; its operation needs [{}]", request.name,
              fmt::join(shape, ", "), fmt::join(request.shape, ", "));
    }
  }

  /// Calls `store(address, values)` for each constant and table.
  void load_floats(const resources& memory, auto store) const {
    memory.store_floats(
        [&](const table_request& request) {
          return detail::read_as_floats(tables_, name_of_table(request), 0, request.size());
        },
        store);
  }

 private:
  [[nodiscard]] std::string name_of_table(const table_request& request) const {
    return table_names_.find(tables_, request.name);
  }

  const tensor_source& tables_;
  tensor_names table_names_;
};

}  // namespace stagecraft
