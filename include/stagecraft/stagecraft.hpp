#pragma once

#include "stagecraft/graph/diagnostics.hpp"  // First, so that few includes are listed above a fault.

#include <string_view>

#include "stagecraft/api/draft_model.hpp"
#include "stagecraft/api/hub.hpp"
#include "stagecraft/api/load.hpp"
#include "stagecraft/engine/ngram_lookup.hpp"

namespace STAGECRAFT_BUILD_NAMESPACE {

/// Loads a folder, or a model of the Hugging Face Hub by name. `load<qwen3>` compiles only that family, and
/// `load<qwen3, cuda>` only that back end.
template <class Families = catalogue, class... Backends>
language_model load(std::string_view folder_or_name, const load_options& options = {}) {
  return load_folder<Families, Backends...>(find_model(folder_or_name, {.events = options.events}), options);
}

}  // namespace STAGECRAFT_BUILD_NAMESPACE
