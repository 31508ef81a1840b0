#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/checkpoint/safetensors_header.hpp"
#include "stagecraft/checkpoint/shard_index.hpp"
#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

/// The tensors of a Hugging Face model folder. Every header is checked on opening, and the files stay open,
/// so a file that is renamed or replaced afterwards is still the one that is read.
class safetensors_checkpoint final : public tensor_source {
 public:
  /// Opens `model.safetensors` or, without one, the shards that `model.safetensors.index.json` lists.
  explicit safetensors_checkpoint(const std::filesystem::path& folder) : origin_(folder.string()) {
    if (is_listed(folder / detail::single_weights_file)) {
      tensors_ = add_file(folder / detail::single_weights_file);
    } else if (is_listed(folder / detail::shard_index_file)) {
      add_shards(folder);
    } else {
      explain_absence(folder);
    }
  }

  /// Opens one safetensors file of any name.
  static safetensors_checkpoint from_file(const std::filesystem::path& path) { return {one_file{}, path}; }

  [[nodiscard]] std::vector<std::string> names() const override {
    std::vector<std::string> sorted;
    sorted.reserve(tensors_.size());
    for (const auto& tensor : tensors_) sorted.push_back(tensor.first);
    return sorted;
  }

  [[nodiscard]] bool contains(const std::string& name) const override { return tensors_.contains(name); }

  [[nodiscard]] tensor_info info(const std::string& name) const override {
    const auto& [tensor, file_index] = locate(name);
    if (tensor.dtype == "F32") return {element_type::f32, tensor.shape};
    if (tensor.dtype == "BF16") return {element_type::bf16, tensor.shape};
    if (tensor.dtype == "F16") return {element_type::f16, tensor.shape};
    fail("{}: tensor {} is stored as {}; expected F32, BF16 or F16", files_[file_index].input.name(), name,
         tensor.dtype);
  }

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    const auto& [tensor, file_index] = locate(name);
    const auto& file = files_[file_index];
    const std::uint64_t size_bytes = tensor.end_bytes - tensor.begin_bytes;
    require(offset_bytes <= size_bytes && bytes.size() <= size_bytes - offset_bytes,
            "{}: cannot read {} bytes at offset {} of tensor {}, which has {}", file.input.name(),
            bytes.size(), offset_bytes, name, size_bytes);
    file.input.read(file.data_offset_bytes + tensor.begin_bytes + offset_bytes, bytes);
  }

 private:
  struct one_file {};

  struct open_file {
    detail::input_file input;
    std::uint64_t data_offset_bytes;
  };

  struct location {
    detail::stored_tensor tensor;
    std::size_t file_index;
  };

  safetensors_checkpoint(one_file, const std::filesystem::path& path) : origin_(path.string()) {
    tensors_ = add_file(path);
  }

  /// True for a broken link too, so that opening it reports the real fault.
  static bool is_listed(const std::filesystem::path& path) {
    std::error_code ignored;
    return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
  }

  [[noreturn]] static void explain_absence(const std::filesystem::path& folder) {
    std::error_code problem;
    const std::filesystem::directory_iterator listing(folder, problem);
    require(!problem, "cannot open the folder {}: {}", folder.string(), problem.message());
    require(!is_listed(folder / "pytorch_model.bin") && !is_listed(folder / "pytorch_model.bin.index.json"),
            "{} has only pytorch_model.bin weights, which are pickles and can run code; load the model in "
            "transformers and call save_pretrained to get safetensors",
            folder.string());
    fail("{} has neither {} nor {}", folder.string(), detail::single_weights_file, detail::shard_index_file);
  }

  /// Keeps the file open and returns its tensors.
  std::map<std::string, location> add_file(const std::filesystem::path& path) {
    detail::input_file input(path);
    const auto header = detail::read_safetensors_header(input);
    std::map<std::string, location> tensors;
    for (const auto& tensor : header.tensors) tensors[tensor.name] = {tensor, files_.size()};
    files_.push_back({std::move(input), header.data_offset_bytes});
    return tensors;
  }

  /// Keeps exactly the tensors that the index lists, each from the shard that it names.
  void add_shards(const std::filesystem::path& folder) {
    const auto index_path = folder / detail::shard_index_file;
    for (const auto& [shard, tensor_names] : detail::read_shard_index(index_path)) {
      auto stored = add_file(folder / shard);
      for (const auto& name : tensor_names) {
        require(stored.contains(name), "{} places tensor {} in {}, which lacks it", index_path.native(), name,
                shard);
        tensors_.insert(stored.extract(name));
      }
    }
  }

  [[nodiscard]] const location& locate(const std::string& name) const {
    const auto found = tensors_.find(name);
    require(found != tensors_.end(), "{} has no tensor named {}", origin_, name);
    return found->second;
  }

  std::string origin_;
  std::vector<open_file> files_;
  std::map<std::string, location> tensors_;
};

}  // namespace stagecraft
