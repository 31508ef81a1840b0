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
#include "stagecraft/checkpoint/quantized_checkpoint.hpp"
#include "stagecraft/checkpoint/stacked_tensors.hpp"
#include "stagecraft/checkpoint/unused_tensors.hpp"

namespace stagecraft::detail {

/// The index of the config's family. Throws if it is none of `known`, or asks for what none implements.
inline std::size_t find_family(const config& file, const std::vector<std::string_view>& known) {
  const auto found = std::ranges::find(known, file.get<std::string>("model_type"));
  if (found == known.end())
    file.reject("model_type", fmt::format("a family of this build: {}", fmt::join(known, ", ")));
  for (const std::string_view key : {"attention_chunk_size", "per_layer_config", "transformers_weights"}) {
    if (file.has(key)) file.reject(key, "none, as it is not implemented");
  }
  if (!file.get("is_causal", true)) file.reject("is_causal", "true");
  static_cast<void>(quantization(file));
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

/// A checkpoint, read as its config says, with the options' extra weights and adapter.
class full_source {
 public:
  full_source(const config& file, const tensor_source& checkpoint, const load_options& options)
      : quantized_(checkpoint, file), stacked_(quantized_, options.extra_weights) {
    if (!options.adapter.empty()) merged_.emplace(stacked_, options.adapter);
  }

  [[nodiscard]] const tensor_source& get() const {
    return merged_ ? static_cast<const tensor_source&>(*merged_) : stacked_;
  }

  void warn_of_unused_adapter(const observer& events) const {
    if (merged_) warn_of_unused(merged_->unused(), "the adapter", events);
  }

 private:
  quantized_checkpoint quantized_;
  stacked_tensors stacked_;
  std::optional<lora_merge> merged_;
};

[[gnu::cold]] inline model_info measure_model(const family_entry& family, const config& file,
                                              const tensor_source& checkpoint, const load_options& options) {
  return choose_backend(family, options)
      .measure(file, full_source(file, checkpoint, options).get(), options, family.twin.define);
}

/// Builds the model, and warns of the tensors that it did not read.
[[gnu::cold]] inline std::unique_ptr<model> load_model(const family_entry& family, const config& file,
                                                       const tensor_source& checkpoint,
                                                       const load_options& options) {
  const full_source source(file, checkpoint, options);
  source.warn_of_unused_adapter(options.events);
  const watched_source watched(source.get());
  std::unique_ptr<model> runner =
      choose_backend(family, options).build(file, watched, options, family.twin.define);
  if (options.share.reads_every_tensor()) warn_of_unused(watched.unused(), "the checkpoint", options.events);
  if (options.engine.speculation.drafts && !runner->info().rewinds)
    options.events.warn("speculation is off: an operation keeps state that a wrong guess would spoil");
  return runner;
}

}  // namespace stagecraft::detail
