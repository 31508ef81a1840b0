#pragma once

#include <filesystem>

#include "stagecraft/checkpoint/checkpoint_files.hpp"
#include "stagecraft/checkpoint/shard_index.hpp"
#include "stagecraft/checkpoint/torch_file.hpp"

namespace stagecraft {

/// The weights of a Hugging Face model folder that `torch.save` wrote. They are read as data: nothing that
/// the files name is ever called.
class pytorch_checkpoint final : public detail::checkpoint_files {
 public:
  /// Opens `pytorch_model.bin` or, without one, the shards that `pytorch_model.bin.index.json` lists.
  explicit pytorch_checkpoint(const std::filesystem::path& folder)
      : checkpoint_files(detail::torch_file::list_tensors, folder, detail::pytorch_file) {}
};

}  // namespace stagecraft
