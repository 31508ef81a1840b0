#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/api/catalogue.hpp"
#include "stagecraft/checkpoint/lora.hpp"
#include "stagecraft/checkpoint/unused_tensors.hpp"

namespace stagecraft::detail {

/// The index of the config's family. Throws if it is none of `known`, or asks for what none implements.
inline std::size_t find_family(const config& file, const std::vector<std::string_view>& known) {
  const auto found = std::ranges::find(known, file.get<std::string>("model_type"));
  if (found == known.end())
    file.reject("model_type", fmt::format("a family of this build: {}", fmt::join(known, ", ")));
  for (const std::string_view key :
       {"quantization_config", "attention_chunk_size", "per_layer_config", "transformers_weights"}) {
    if (file.has(key)) file.reject(key, "none, as it is not implemented");
  }
  if (!file.get("is_causal", true)) file.reject("is_causal", "true");
  return found - known.begin();
}

inline family_entry find_family(const config& file, const std::vector<family_entry>& families) {
  std::vector<std::string_view> known(families.size());
  std::ranges::transform(families, known.begin(), &family_entry::model_type);
  return families[find_family(file, known)];
}

inline backend_entry choose_backend(const family_entry& family, const load_options& options) {
  const bool automatic = options.backend == backend_choice::automatic;
  const bool on_twin = options.backend == backend_choice::native ||
                       (automatic && family.host.build == nullptr && !options.type);
  const backend_entry& host = on_twin ? family.twin : family.host;
  if (automatic || options.backend == backend_choice::cuda) {
    const std::string problem =
        family.gpu.build != nullptr ? family.gpu.problem(options) : "the cuda back end is not in this build";
    if (problem.empty()) return family.gpu;
    require(automatic && host.build != nullptr && options.device == 0 && options.stream == nullptr, "{}",
            problem);
    if (family.gpu.build != nullptr) options.events.warn(problem + "; running on the CPU");
  }
  if (host.build == nullptr) fail("the {} back end is not in this build", on_twin ? native::name : cpu::name);
  return host;
}

/// Merges any adapter, builds the model, and warns of the tensors that it did not read.
inline std::unique_ptr<model> load_model(const family_entry& family, const config& file,
                                         const tensor_source& source, const load_options& options) {
  std::optional<lora_merge> merged;
  if (!options.adapter.empty())
    warn_of_unused(merged.emplace(source, options.adapter).unused(), "the adapter", options.events);
  const watched_source watched(merged ? *merged : source);
  std::unique_ptr<model> runner = choose_backend(family, options).build(file, watched, options);
  warn_of_unused(watched.unused(), "the checkpoint", options.events);
  return runner;
}

}  // namespace stagecraft::detail
