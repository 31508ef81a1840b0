#pragma once

#include "stagecraft/graph/diagnostics.hpp"  // First, so that few includes are listed above a fault.

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/api/hub.hpp"
#include "stagecraft/api/load.hpp"
#include "stagecraft/api/parallel/rank.hpp"

namespace stagecraft::detail {

/// `load(rank)` finds the checkpoint and gives it to `rank.load`.
inline std::unique_ptr<model> run_rank(const parallel_options& split, const load_options& options,
                                       const std::function<void(job_rank&)>& load) {
  job_rank rank(split);
  rank.or_fail([&] {
    rank.check_settings(options);
    load(rank);
    if (!rank.leads()) rank.follow();
  });
  return rank.leads() ? rank.lead() : nullptr;
}

inline std::optional<language_model> load_parallel(const std::vector<family_entry>& families,
                                                   std::string_view folder_or_name,
                                                   const parallel_options& split,
                                                   const load_options& options) {
  std::filesystem::path folder;
  std::optional<tokenizer> vocabulary;
  std::vector<token_id> end_tokens;
  std::unique_ptr<model> leader = run_rank(split, options, [&](job_rank& rank) {
    folder = find_model(folder_or_name, {.events = options.events});
    const auto busy = rank.start_work();  // A download has time limits of its own.
    const config file = read_model_config(folder);
    const family_entry family = find_family(file, families);
    if (rank.leads()) end_tokens = read_end_tokens(folder, file, options.events);
    if (rank.leads()) warn_of_idle_adapter(folder, options);
    if (rank.leads() && options.load_tokenizer) vocabulary = tokenizer::from_folder(folder);
    rank.load(family, file, *open_checkpoint(folder), options);
  });
  if (!leader) return std::nullopt;
  return language_model(std::move(leader), std::move(vocabulary), std::move(end_tokens), options.engine,
                        folder);
}

inline std::optional<language_model> load_parallel(const std::vector<family_entry>& families,
                                                   const config& file, const tensor_source& source,
                                                   const parallel_options& split,
                                                   const load_options& options) {
  std::unique_ptr<model> leader = run_rank(
      split, options, [&](job_rank& rank) { rank.load(find_family(file, families), file, source, options); });
  if (!leader) return std::nullopt;
  return language_model(std::move(leader), std::nullopt, file.token_ids("eos_token_id"), options.engine);
}

}  // namespace stagecraft::detail

// Every rank calls one of these. Rank 0 gets the model. The others work for it inside the call, and get
// nothing once it has been destroyed. If the job fails, each throws the same error.
namespace STAGECRAFT_BUILD_NAMESPACE {

/// As `load`.
template <class Families = catalogue, class... Backends>
std::optional<language_model> load_parallel(std::string_view folder_or_name, const parallel_options& split,
                                            const load_options& options = {}) {
  return detail::load_parallel(entries_for<Backends...>(typename as_family_list<Families>::type{}),
                               folder_or_name, split, options);
}

/// As `load_weights`.
template <class Families = catalogue, class... Backends>
std::optional<language_model> load_parallel(const config& file, const tensor_source& source,
                                            const parallel_options& split, const load_options& options = {}) {
  return detail::load_parallel(entries_for<Backends...>(typename as_family_list<Families>::type{}), file,
                               source, split, options);
}

}  // namespace STAGECRAFT_BUILD_NAMESPACE
