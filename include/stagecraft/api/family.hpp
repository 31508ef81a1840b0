#pragma once

#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/coded_source.hpp"
#include "stagecraft/checkpoint/config.hpp"
#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/dispatch/backend.hpp"
#include "stagecraft/dispatch/plan.hpp"
#include "stagecraft/engine/load_options.hpp"
#include "stagecraft/engine/model.hpp"

namespace stagecraft {

/// What a config becomes on an H100, worked out without weights or a GPU.
struct model_outline {
  nlohmann::ordered_json settings;  ///< The config as understood.
  element_type stored_type = element_type::f32;
  model_info info;
  std::vector<lowered_stage> decode;   ///< For up to 8 sequences with one new token each.
  std::vector<lowered_stage> prefill;  ///< For many tokens.
  std::vector<weight_request> weights;
  memory_need on_host = {};  ///< Of the operations that run as their twins.
  std::vector<stored_key> decode_keys = {};
  std::vector<stored_key> prefill_keys = {};
  std::map<std::string, detail::coded_matrix> quantized = {};  ///< The tensors that the config says are.
};

struct model_definition;

/// Makes a family's list for a checkpoint.
using definer = model_definition (*)(const config&, const tensor_source&, const load_options&);

// A family is a struct with `model_type`, `base_prefix`, `embeddings`, `read(config)` and
// `operations(settings)`; see models/llama.hpp. The two templates below are all that is compiled for it. They
// are defined in api/build.hpp, so that a file that links them prebuilt need not parse any model or kernel.

template <class Family>
struct family_reader {
  static std::string_view model_type();
  static model_outline outline(const config& file, const load_options& options);
};

template <class Family, class Backend>
struct family_builder {
  /// Why the back end cannot run here; empty if it can.
  static std::string problem(const load_options& options);
  static model_definition define(const config& file, const tensor_source& source,
                                 const load_options& options);
  /// `twin` is the `define` of `native`, or null.
  static model_info measure(const config& file, const tensor_source& source, const load_options& options,
                            definer twin);
  static std::unique_ptr<model> build(const config& file, const tensor_source& source,
                                      const load_options& options, definer twin);
};

template <class... Families>
struct family_list {};

}  // namespace stagecraft
