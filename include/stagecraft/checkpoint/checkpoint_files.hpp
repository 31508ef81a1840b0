#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/checkpoint/shard_index.hpp"
#include "stagecraft/checkpoint/stored_tensor.hpp"
#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// The tensors of one file or of shards, in any format. Every file is checked on opening and stays open, so
/// one that is renamed or replaced afterwards is still the one that is read.
class checkpoint_files : public tensor_source {
 public:
  /// Lists a file's tensors, having checked that each lies inside it.
  using format = std::vector<stored_tensor> (*)(const input_file&);

  /// Opens one file.
  [[gnu::cold]] checkpoint_files(format list, const std::filesystem::path& file) : origin_(file.native()) {
    tensors_ = add_file(list, file);
  }

  /// Opens the folder's file of that name or, without one, the shards that its index lists.
  [[gnu::cold]] checkpoint_files(format list, const std::filesystem::path& folder, const char* name)
      : origin_(folder.native()) {
    if (is_present(folder / name)) {
      tensors_ = add_file(list, folder / name);
    } else if (is_present(folder / index_of(name))) {
      add_shards(list, folder, folder / index_of(name));
    } else {
      std::error_code problem;
      const std::filesystem::directory_iterator listing(folder, problem);
      require(!problem, "cannot open the folder {}: {}", origin_, problem.message());
      fail("{} has neither {} nor {}", origin_, name, index_of(name));
    }
  }

  [[nodiscard]] std::vector<std::string> names() const override {
    std::vector<std::string> sorted;
    sorted.reserve(tensors_.size());
    for (const auto& tensor : tensors_) sorted.push_back(tensor.first);
    return sorted;
  }

  [[nodiscard]] bool contains(const std::string& name) const override { return tensors_.contains(name); }

  [[nodiscard]] tensor_info info(const std::string& name) const override {
    const auto& [tensor, file_index] = locate(name);
    const bool is_f32 = tensor.dtype == "F32";
    const bool is_bf16 = tensor.dtype == "BF16";
    require(is_f32 || is_bf16 || tensor.dtype == "F16",
            "{}: tensor {} is stored as {}; expected F32, BF16 or F16", files_[file_index].name(), name,
            tensor.dtype);
    return {is_f32 ? element_type::f32 : is_bf16 ? element_type::bf16 : element_type::f16, tensor.shape};
  }

  [[nodiscard]] raw_tensor_info raw_info(const std::string& name) const override {
    const stored_tensor& tensor = locate(name).tensor;
    return {tensor.dtype, tensor.shape};
  }

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    const auto& [tensor, file_index] = locate(name);
    const input_file& file = files_[file_index];
    const bool is_dense = tensor.strides.empty();
    const std::size_t element_bytes = is_dense ? 0 : dtype_bits(tensor.dtype).value_or(0) / 8;
    std::uint64_t size_bytes = element_bytes;
    for (const std::int64_t extent : tensor.shape) size_bytes *= extent;
    require_inside(name, is_dense ? tensor.end_bytes - tensor.begin_bytes : size_bytes, offset_bytes,
                   bytes.size());
    if (is_dense) return file.read(tensor.begin_bytes + offset_bytes, bytes);
    gather(tensor, element_bytes, file, offset_bytes, bytes);
  }

 private:
  struct location {
    stored_tensor tensor;
    std::size_t file_index;
  };

  /// Reads all that a tensor with strides spans, and picks its elements out of that.
  static void gather(const stored_tensor& tensor, std::size_t element_bytes, const input_file& file,
                     std::uint64_t offset_bytes, std::span<std::byte> bytes) {
    const std::string spanned = file.read_text(tensor.begin_bytes, tensor.end_bytes - tensor.begin_bytes);
    for (std::size_t done = 0; done < bytes.size();) {
      std::uint64_t index = (offset_bytes + done) / element_bytes;
      const std::size_t skipped = (offset_bytes + done) % element_bytes;
      std::uint64_t place = 0;
      for (std::size_t axis = tensor.shape.size(); axis-- > 0; index /= tensor.shape[axis])
        place += index % tensor.shape[axis] * tensor.strides[axis];
      const std::size_t count = std::min(element_bytes - skipped, bytes.size() - done);
      std::memcpy(&bytes[done], &spanned[(place * element_bytes) + skipped], count);
      done += count;
    }
  }

  /// Keeps the file open and returns its tensors.
  [[gnu::cold]] std::map<std::string, location> add_file(format list, const std::filesystem::path& path) {
    files_.emplace_back(path);
    reject_git_lfs_pointer(files_.back());
    std::map<std::string, location> tensors;
    for (stored_tensor& tensor : list(files_.back())) {
      location& place = tensors[tensor.name];
      place = {std::move(tensor), files_.size() - 1};
    }
    return tensors;
  }

  /// Keeps exactly the tensors that the index lists, each from the shard that it names.
  [[gnu::cold]] void add_shards(format list, const std::filesystem::path& folder,
                                const std::filesystem::path& index) {
    for (const auto& [shard, tensor_names] : read_shard_index(index)) {
      auto stored = add_file(list, folder / shard);
      for (const auto& name : tensor_names) {
        require(stored.contains(name), "{} places tensor {} in {}, which lacks it", index.native(), name,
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
  std::vector<input_file> files_;
  std::map<std::string, location> tensors_;
};

}  // namespace stagecraft::detail
