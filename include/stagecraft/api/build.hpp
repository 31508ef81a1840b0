#pragma once

#include "stagecraft/graph/diagnostics.hpp"  // First, so that few includes are listed above a fault.

#include <array>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "stagecraft/api/family.hpp"
#include "stagecraft/api/specialised.hpp"
#include "stagecraft/checkpoint/memory_tensors.hpp"
#include "stagecraft/checkpoint/planned_matrices.hpp"
#include "stagecraft/dispatch/planner.hpp"
#include "stagecraft/engine/host_model.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#ifdef __CUDACC__
#include "stagecraft/engine/cuda_model.cuh"
#endif

namespace stagecraft {

namespace detail {

/// Families that share a list share this function.
template <class Backend, class List>
std::function<void(plan_builder&)> lowering_of(List list) {
  return [kept = std::make_shared<List>(std::move(list))](plan_builder& builder) {
    planner<Backend>(builder).lower_model(*kept);
  };
}

bool extrapolates([[maybe_unused]] const auto& settings) {
  if constexpr (requires { settings.extrapolates; }) {
    return settings.extrapolates;
  } else {
    return false;
  }
}

template <class Family, class Backend>
[[gnu::cold]] model_definition define(const auto& settings) {
  return {Family::model_type,
          {Family::base_prefix, settings.tie_word_embeddings ? Family::embeddings : ""},
          settings.vocab_size,
          settings.max_position_embeddings,
          backend_facts::of<Backend>(),
          lowering_of<Backend>(Family::operations(settings)),
          extrapolates(settings)};
}

[[gnu::cold]] inline model_definition with_twin(definer own, definer twin, const config& file,
                                                const tensor_source& source, const load_options& options) {
  model_definition definition = own(file, source, options);
  if (twin != nullptr) definition.twin = [&, twin] { return twin(file, source, {}); };
  return definition;
}

[[gnu::cold]] inline model_outline outline_of(const model_definition& definition, const config& file,
                                              const load_options& options) {
  const element_type stored = stored_type(file);
  target device = gpu_layout::describe(options.type.value_or(gpu_layout::type_for(stored)),
                                       gpu_layout::hopper_shared_bytes);
  device.fuse = options.fuse;
  coded_matrices quantized;
  if (const quantization settings(file); settings.method != quant_method::none) {
    quantized = plan_matrices(settings, stored, model_survey(definition, device, options).memory.uses(),
                              options.events);
  }
  const memory_tensors none;
  const lowered_model lowered(definition, device, random_codes(none, quantized), options,
                              std::numeric_limits<std::size_t>::max());
  const plan& decode = lowered.plan_of({true, true});
  const plan& prefill = lowered.plan_of({false, false});
  model_outline result{{},
                       stored,
                       lowered.info(),
                       decode.stages,
                       prefill.stages,
                       {},
                       lowered.has_twins() ? lowered.twin_memory().need() : memory_need{},
                       decode.keys,
                       prefill.keys,
                       std::move(quantized)};
  for (const resources* memory : std::array{&lowered.memory(), &lowered.twin_memory()}) {
    for (const auto& [request, view] : memory->weights_to_load()) result.weights.push_back(request);
  }
  return result;
}

}  // namespace detail

template <class Family>
std::string_view family_reader<Family>::model_type() {
  return Family::model_type;
}

template <class Family>
model_outline family_reader<Family>::outline(const config& file, const load_options& options) {
  const auto settings = Family::read(file);
  model_outline result = detail::outline_of(detail::define<Family, dry_run>(settings), file, options);
  settings.describe(result.settings);
  return result;
}

template <class Family, class Backend>
std::string family_builder<Family, Backend>::problem(const load_options& options) {
  return find_problem(Backend{}, options);
}

template <class Family, class Backend>
model_definition family_builder<Family, Backend>::define(const config& file, const tensor_source& source,
                                                         const load_options& options) {
  auto settings = Family::read(file);
  if (settings.tie_word_embeddings &&
      tensor_names{Family::base_prefix, Family::embeddings}.has_own_head(source)) {
    options.events.warn(
        "the config ties the head to the embeddings, but the checkpoint's differ; using its head");
    settings.tie_word_embeddings = false;
  }
  return detail::define<Family, typename detail::narrowed<Family, Backend>::type>(settings);
}

template <class Family, class Backend>
model_info family_builder<Family, Backend>::measure(const config& file, const tensor_source& source,
                                                    const load_options& options, definer twin) {
  return measure_model(Backend{}, detail::with_twin(&define, twin, file, source, options), source, options);
}

template <class Family, class Backend>
std::unique_ptr<model> family_builder<Family, Backend>::build(const config& file, const tensor_source& source,
                                                              const load_options& options, definer twin) {
  return make_model(Backend{}, detail::with_twin(&define, twin, file, source, options), source, options);
}

}  // namespace stagecraft
