#pragma once

#include "stagecraft/graph/diagnostics.hpp"  // First, so that few includes are listed above a fault.

#include <algorithm>
#include <array>
#include <cstddef>
#include <filesystem>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/api/generation_config.hpp"
#include "stagecraft/api/language_model.hpp"
#include "stagecraft/api/load_model.hpp"
#include "stagecraft/checkpoint/model_config.hpp"
#include "stagecraft/checkpoint/open_checkpoint.hpp"
#include "stagecraft/checkpoint/planned_matrices.hpp"
#include "stagecraft/checkpoint/random_weights.hpp"

namespace stagecraft::detail {

/// As in transformers, a generation config that names end tokens overrides the model's.
inline std::vector<token_id> read_end_tokens(const std::filesystem::path& folder, const config& file,
                                             const observer& events) {
  const config generation = read_generation_config(folder);
  for (const std::string_view key :
       {"suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size"}) {
    if (generation.is_on(key) && generation.as_json(key) != "0")
      events.warn(fmt::format("{} sets {}, which is not applied", generation.origin(), key));
  }
  return (generation.has("eos_token_id") ? generation : file).token_ids("eos_token_id");
}

inline void warn_of_idle_adapter(const std::filesystem::path& folder, const load_options& options) {
  if (options.adapter.empty() && is_present(folder / "adapter_config.json"))
    options.events.warn(folder.string() +
                        " also holds an adapter, which is merged only if it is given as one");
}

inline language_model load_folder(const std::vector<family_entry>& families,
                                  const std::filesystem::path& folder, const load_options& options) {
  const config file = read_model_config(folder);
  const family_entry family = find_family(file, families);
  std::vector<token_id> end_tokens = read_end_tokens(folder, file, options.events);
  warn_of_idle_adapter(folder, options);
  const std::unique_ptr<tensor_source> checkpoint = open_checkpoint(folder);
  auto vocabulary = std::async(options.threads == 1 ? std::launch::deferred : std::launch::async,
                               [&]() -> std::optional<tokenizer> {
                                 if (!options.load_tokenizer) return std::nullopt;
                                 return tokenizer::from_folder(folder);
                               });
  std::unique_ptr<model> runner = load_model(family, file, *checkpoint, options);
  return {std::move(runner), vocabulary.get(), std::move(end_tokens), options.engine, folder};
}

template <class... Families>
model_outline outline_among(family_list<Families...> /*families*/, const config& file,
                            const load_options& options) {
  constexpr std::array readers{&family_reader<Families>::outline...};
  return readers.at(find_family(
      file, std::vector<std::string_view>{family_reader<Families>::model_type()...}))(file, options);
}

}  // namespace stagecraft::detail

// In each of these, `Families` is one family or a `family_list`, and `Backends` narrows what is compiled.
namespace STAGECRAFT_BUILD_NAMESPACE {

/// Loads a Hugging Face folder as it is. `load`, in stagecraft.hpp, takes Hub names too.
template <class Families = catalogue, class... Backends>
language_model load_folder(const std::filesystem::path& folder, const load_options& options = {}) {
  return detail::load_folder(entries_for<Backends...>(typename as_family_list<Families>::type{}), folder,
                             options);
}

/// The back end, limits and memory that `load_folder` would give now. It loads no weights.
template <class Families = catalogue, class... Backends>
model_info measure_folder(const std::filesystem::path& folder, const load_options& options = {}) {
  const config file = read_model_config(folder);
  const auto family =
      detail::find_family(file, entries_for<Backends...>(typename as_family_list<Families>::type{}));
  return detail::measure_model(family, file, *open_checkpoint(folder), options);
}

/// Loads weights from anywhere. The model has no tokenizer.
template <class Families = catalogue, class... Backends>
language_model load_weights(const config& file, const tensor_source& source,
                            const load_options& options = {}) {
  const auto family =
      detail::find_family(file, entries_for<Backends...>(typename as_family_list<Families>::type{}));
  return {detail::load_model(family, file, source, options), std::nullopt, file.token_ids("eos_token_id"),
          options.engine};
}

/// The stages, kernels and memory that a config gives.
template <class Families = catalogue>
model_outline inspect(const config& file, const load_options& options = {}) {
  return detail::outline_among(typename as_family_list<Families>::type{}, file, options);
}

/// A model of a config's shape with random weights, for timing. See `random_weights` for `heavy_tails`.
template <class Families = catalogue, class... Backends>
language_model load_random(const config& file, const load_options& options = {}, bool heavy_tails = false) {
  const model_outline outline = inspect<Families>(file, options);
  const random_weights values(outline.weights, heavy_tails);
  return load_weights<Families, Backends...>(file, detail::random_codes(values, outline.quantized), options);
}

}  // namespace STAGECRAFT_BUILD_NAMESPACE
