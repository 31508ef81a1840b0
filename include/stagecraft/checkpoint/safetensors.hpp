#pragma once

#include <filesystem>

#include "stagecraft/checkpoint/checkpoint_files.hpp"
#include "stagecraft/checkpoint/safetensors_header.hpp"
#include "stagecraft/checkpoint/shard_index.hpp"

namespace stagecraft {

/// The safetensors weights of a Hugging Face model folder.
class safetensors_checkpoint final : public detail::checkpoint_files {
 public:
  /// Opens `model.safetensors` or, without one, the shards that `model.safetensors.index.json` lists.
  explicit safetensors_checkpoint(const std::filesystem::path& folder)
      : checkpoint_files(detail::read_safetensors_header, folder, detail::safetensors_file) {}

  /// Opens one safetensors file of any name.
  static safetensors_checkpoint from_file(const std::filesystem::path& path) {
    return {detail::read_safetensors_header, path};
  }

 private:
  safetensors_checkpoint(format list, const std::filesystem::path& file) : checkpoint_files(list, file) {}
};

}  // namespace stagecraft
