#pragma once

#include <limits>
#include <memory>
#include <string>
#include <string_view>

#include "stagecraft/api/family.hpp"
#include "stagecraft/engine/host_model.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#ifdef __CUDACC__
#include "stagecraft/engine/cuda_model.cuh"
#endif

namespace stagecraft {

namespace detail {

template <class Family, class Backend>
model_definition<Backend> define(const auto& settings) {
  return {Family::model_type,
          {Family::base_prefix, settings.tie_word_embeddings ? Family::embeddings : ""},
          settings.vocab_size,
          settings.max_position_embeddings,
          [list = std::make_shared<decltype(Family::operations(settings))>(Family::operations(settings))](
              planner<Backend>& plan) { plan.lower_model(*list); }};
}

template <class Family, class Backend>
model_definition<Backend> define_for(const config& file, const tensor_source& source,
                                     const load_options& options) {
  auto settings = Family::read(file);
  if (settings.tie_word_embeddings &&
      tensor_names{Family::base_prefix, Family::embeddings}.has_own_head(source)) {
    options.events.warn(
        "the config ties the head to the embeddings, but the checkpoint's differ; using its head");
    settings.tie_word_embeddings = false;
  }
  return define<Family, Backend>(settings);
}

inline element_type stored_type(const config& file) {
  const std::string name = file.get("dtype", file.get("torch_dtype", "float32"));
  if (name == name_of(element_type::bf16)) return element_type::bf16;
  return name == name_of(element_type::f16) ? element_type::f16 : element_type::f32;
}

}  // namespace detail

template <class Family>
std::string_view family_reader<Family>::model_type() {
  return Family::model_type;
}

template <class Family>
model_outline family_reader<Family>::outline(const config& file, const load_options& options) {
  const auto settings = Family::read(file);
  const element_type stored = detail::stored_type(file);
  target device = gpu_layout::describe(options.type.value_or(gpu_layout::type_for(stored)),
                                       gpu_layout::hopper_shared_bytes);
  device.fuse = options.fuse;
  const lowered_model<dry_run> lowered(detail::define<Family, dry_run>(settings), device, options,
                                       std::numeric_limits<std::size_t>::max());
  model_outline result{{},
                       stored,
                       lowered.info(),
                       lowered.plan_of({true, true}).stages,
                       lowered.plan_of({false, false}).stages,
                       {}};
  settings.describe(result.settings);
  for (const auto& [request, view] : lowered.memory().weights_to_load()) result.weights.push_back(request);
  return result;
}

template <class Family, class Backend>
std::string family_builder<Family, Backend>::problem(const load_options& options) {
  return find_problem(Backend{}, options);
}

template <class Family, class Backend>
model_info family_builder<Family, Backend>::measure(const config& file, const tensor_source& source,
                                                    const load_options& options) {
  return measure_model(detail::define_for<Family, Backend>(file, source, options), source, options);
}

template <class Family, class Backend>
std::unique_ptr<model> family_builder<Family, Backend>::build(const config& file, const tensor_source& source,
                                                              const load_options& options) {
  return make_model(detail::define_for<Family, Backend>(file, source, options), source, options);
}

}  // namespace stagecraft
