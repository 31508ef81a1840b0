#pragma once

#include <filesystem>
#include <memory>

#include "stagecraft/checkpoint/pytorch.hpp"
#include "stagecraft/checkpoint/safetensors.hpp"

namespace stagecraft {

/// A folder's safetensors weights or, if it has none, its `pytorch_model.bin`.
[[gnu::cold]] inline std::unique_ptr<tensor_source> open_checkpoint(const std::filesystem::path& folder) {
  const auto has = [&](const char* name) {
    return detail::is_present(folder / name) || detail::is_present(folder / detail::index_of(name));
  };
  if (has(detail::safetensors_file)) return std::make_unique<safetensors_checkpoint>(folder);
  require(has(detail::pytorch_file), "{} has no weights: neither {} nor {}, nor an index of shards",
          folder.native(), detail::safetensors_file, detail::pytorch_file);
  return std::make_unique<pytorch_checkpoint>(folder);
}

}  // namespace stagecraft
