#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include "stagecraft/api/hub/cache.hpp"
#include "stagecraft/api/hub/downloader.hpp"
#include "stagecraft/api/hub/environment.hpp"
#include "stagecraft/api/hub/names.hpp"
#include "stagecraft/api/hub/options.hpp"
#include "stagecraft/checkpoint/shard_index.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

namespace detail {

/// Asks `obtain` to put each wanted file in `snapshot`, and returns the first required one that it could not.
/// Optional files come before the required ones of their group, so an interrupted download is never mistaken
/// for a model that lacks them.
inline std::optional<std::string> gather_files(hub_files files, const std::filesystem::path& snapshot,
                                               const std::function<bool(const std::string&)>& obtain) {
  if (!obtain("config.json")) return "config.json";
  if (files != hub_files::tokenizer) obtain("quantize_config.json");
  if (files == hub_files::config) return {};

  for (const char* file : {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
                           "additional_chat_templates/tool_use.jinja"})
    obtain(file);
  const auto obtain_older_tokenizer = [&] {
    obtain("added_tokens.json");
    return obtain("tokenizer.model") || (obtain("merges.txt") && obtain("vocab.json"));
  };
  // Weights are of use without a tokenizer, to a caller that has token ids.
  if (!obtain("tokenizer.json") && !obtain_older_tokenizer() && files == hub_files::tokenizer)
    return "tokenizer.json";
  if (files == hub_files::tokenizer) return {};

  obtain("generation_config.json");
  for (const char* weights : {safetensors_file, pytorch_file}) {
    if (obtain(weights)) return {};
    if (!obtain(index_of(weights))) continue;
    for (const auto& shard : read_shard_index(snapshot / index_of(weights))) {
      if (!obtain(shard.first)) return shard.first;
    }
    return {};
  }
  return safetensors_file;
}

inline std::filesystem::path fetch_snapshot(std::string_view name, const download_options& options) {
  const model_cache cache(hub_cache_folder(), std::string(name));
  const auto cached_commit = cache.commit_of(options.revision);
  std::optional<std::string> uncached = "config.json";
  if (cached_commit) {
    uncached = gather_files(options.files, cache.snapshot(*cached_commit),
                            [&](const std::string& file) { return cache.has(*cached_commit, file); });
  }
  if (hub_is_offline()) {
    if (!uncached) return cache.snapshot(*cached_commit);
    throw remote_error(fmt::format("HF_HUB_OFFLINE is set, and {} lacks {} for revision '{}'",
                                   cache.folder().native(), *uncached, options.revision));
  }

  try {
    downloader source(name, options.revision, cache, options.events, /*has_fallback=*/!uncached);
    auto snapshot = cache.snapshot(source.commit());
    const auto missing =
        gather_files(options.files, snapshot, [&](const std::string& file) { return source.obtain(file); });
    if (missing) throw remote_error(fmt::format("it has no {} at revision '{}'", *missing, options.revision));
    // Until now the branch has named the old snapshot, which stays usable if this one cannot be finished.
    cache.set_commit(options.revision, source.commit());
    return snapshot;
  } catch (const remote_error& problem) {
    if (uncached) throw;
    options.events.warn(fmt::format("using the cached copy of {}: {}", name, problem.what()));
    return cache.snapshot(*cached_commit);
  }
}

/// Whether a valid Hub name is more likely a path with a typing mistake.
inline bool looks_like_path(const std::filesystem::path& path) {
  std::error_code ignored;
  const auto extension = path.extension();
  return std::filesystem::is_directory(path.parent_path(), ignored) ||
         std::filesystem::is_symlink(path, ignored) || extension == ".safetensors" || extension == ".json" ||
         extension == ".bin" || extension == ".gguf";
}

}  // namespace detail

/// Brings a model such as "Qwen/Qwen3-0.6B" into the Hugging Face cache and returns its snapshot folder,
/// whose files all come from one commit. If the server cannot supply the model, a cached copy is used, with a
/// warning. Several threads or processes may download at once. An observer may throw to cancel; a later call
/// resumes.
inline std::filesystem::path download(std::string_view name, const download_options& options = {}) {
  require(detail::is_hub_name(name), "'{}' is not a Hub name, such as Qwen/Qwen3-0.6B", name);
  require(detail::stays_inside_folder(options.revision), "'{}' is not a branch, a tag or a commit hash",
          options.revision);
  try {
    return detail::fetch_snapshot(name, options);
  } catch (const detail::remote_error& problem) {
    fail("cannot download {}: {}", name, problem.what());
  } catch (const std::filesystem::filesystem_error& problem) {
    fail("cannot download {}: {}: {}", name, problem.path1().native(), problem.code().message());
  }
}

/// Returns an existing folder as it is, and downloads a Hub name. Text that is evidently a path never reaches
/// the network; that includes `a/b` when a folder `a` exists.
inline std::filesystem::path find_model(std::string_view folder_or_name,
                                        const download_options& options = {}) {
  require(!folder_or_name.empty(), "the model is empty; give a folder or a Hub name");
  std::filesystem::path path(folder_or_name);
  std::error_code problem;
  const auto status = std::filesystem::status(path, problem);
  if (std::filesystem::is_directory(status)) return path;
  require(!std::filesystem::exists(status), "{} is a file; give the folder that holds config.json",
          folder_or_name);
  require(detail::is_hub_name(folder_or_name),
          "cannot open the folder {}: {}; nor is it a Hub name, such as Qwen/Qwen3-0.6B", folder_or_name,
          problem.message());
  require(!detail::looks_like_path(path),
          "cannot open the folder {}: {}; it looks like a path here, so it was not sought on the Hub",
          folder_or_name, problem.message());
  return download(folder_or_name, options);
}

}  // namespace stagecraft
