#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/checkpoint_files.hpp"
#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/checkpoint/lora_config.hpp"
#include "stagecraft/checkpoint/safetensors_header.hpp"
#include "stagecraft/checkpoint/tensor_names.hpp"
#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/checkpoint/torch_file.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

/// A model's tensors with a PEFT LoRA adapter merged into them as they are read. Each sum is made in fp32 and
/// rounded once, to the type of the model's tensor.
class lora_merge final : public tensor_source {
 public:
  /// `folder` holds `adapter_config.json`, and `adapter_model.safetensors` or `adapter_model.bin`. `base`
  /// must outlive this object.
  [[gnu::cold]] lora_merge(const tensor_source& base, const std::filesystem::path& folder)
      : base_(base), settings_(config::from_file(folder / "adapter_config.json")), adapter_(open(folder)) {
    find_tied_embeddings();
    for (const std::string& name : adapter_.names()) {
      if (!add(name)) unused_.push_back(name);
    }
    require(!changes_.empty(), "the adapter {} fits no tensor of the model{}{}", folder.native(),
            unused_.empty() ? "" : "; it has, for one, ", unused_.empty() ? "" : unused_.front());
    // What PEFT adds to one of two tied tensors leaves the other as it is.
    if (!tied_embeddings_.empty() && changes_.contains(tied_embeddings_))
      changes_[std::string(tensor_names::head)];
    for (auto& [name, each] : changes_) {
      if (each.rank != 0) read_factors(each, info(name).shape, is_quantized(name));
    }
  }

  /// The adapter's tensors that have no place in the model.
  [[nodiscard]] const std::vector<std::string>& unused() const { return unused_; }

  [[gnu::cold]] [[nodiscard]] std::vector<std::string> names() const override {
    std::vector<std::string> sorted = base_.names();
    const std::string head(tensor_names::head);
    if (contains(head) && !base_.contains(head)) sorted.insert(std::ranges::lower_bound(sorted, head), head);
    return sorted;
  }

  [[nodiscard]] bool contains(const std::string& name) const override {
    return base_.contains(name) || changes_.contains(name);
  }

  [[nodiscard]] tensor_info info(const std::string& name) const override { return base_.info(in_base(name)); }

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    const auto found = changes_.find(name);
    if (found == changes_.end()) return base_.read(name, offset_bytes, bytes);
    const change& how = found->second;
    const tensor_info whole = info(name);
    detail::require_inside(name, whole.size_bytes(), offset_bytes, bytes.size());
    if (bytes.empty()) return;

    const std::size_t columns = how.rank == 0 ? 1 : whole.shape[1];
    const std::size_t row_bytes = columns * size_of(whole.type);
    const std::size_t first_row = offset_bytes / row_bytes;
    const std::size_t rows = ((offset_bytes + bytes.size() - 1) / row_bytes) + 1 - first_row;
    const bool replaced = !how.replacement.empty();
    std::vector<float> values =
        detail::read_as_floats(replaced ? adapter_ : base_, replaced ? how.replacement : in_base(name),
                               first_row * columns, rows * columns);
    if (how.rank != 0) add_product(how, first_row, columns, values);
    std::memcpy(bytes.data(), &detail::narrow_in_place(values, whole.type)[offset_bytes % row_bytes],
                bytes.size());
  }

  [[nodiscard]] bool is_quantized(const std::string& name) const override {
    return base_.is_quantized(in_base(name));
  }

  [[nodiscard]] std::optional<matrix_coding> coding(const std::string& name) const override {
    return changes_.contains(name) ? std::nullopt : base_.coding(name);
  }

  void read_codes(const std::string& name, int first_row, int first_column,
                  const coded_rows& to) const override {
    require(!changes_.contains(name), "tensor {} has no codes, as an adapter changes it", name);
    base_.read_codes(name, first_row, first_column, to);
  }

 private:
  /// A tensor becomes its replacement, if it has one, plus `scale * left * right`.
  struct change {
    std::string replacement;
    std::string a, b;  // The adapter's [rank, in] and [out, rank].
    bool is_embedding = false;
    std::size_t rank = 0;
    float scale = 0;
    std::vector<float> left, right;
  };

  [[gnu::cold]] static detail::checkpoint_files open(const std::filesystem::path& folder) {
    const std::filesystem::path preferred = folder / "adapter_model.safetensors";
    const std::filesystem::path older = folder / "adapter_model.bin";
    if (!detail::is_present(preferred) && detail::is_present(older))
      return {detail::torch_file::list_tensors, older};
    return {detail::read_safetensors_header, preferred};
  }

  static bool remove_suffix(std::string& text, std::string_view suffix) {
    if (!text.ends_with(suffix)) return false;
    text.resize(text.size() - suffix.size());
    return true;
  }

  /// A checkpoint without a head ties it to the embeddings.
  [[gnu::cold]] void find_tied_embeddings() {
    if (base_.contains(std::string(tensor_names::head)) || base_.contains("embed_out.weight")) return;
    for (const std::string& name : base_.names()) {
      for (const char* table :
           {"embed_tokens.weight", "wte.weight", "word_embeddings.weight", "embed_in.weight"}) {
        if (name.ends_with(table)) tied_embeddings_ = name;
      }
    }
  }

  [[nodiscard]] std::string in_base(const std::string& name) const {
    return name == tensor_names::head && !tied_embeddings_.empty() && contains(name) ? tied_embeddings_
                                                                                     : name;
  }

  /// Null if the model has no such tensor. A checkpoint saved without its head lacks the name's first part.
  [[gnu::cold]] change* change_of(std::string& name) {
    const bool is_tied_head = name == tensor_names::head && !tied_embeddings_.empty();
    if (!is_tied_head && !base_.contains(name)) name.erase(0, name.find('.') + 1);
    return is_tied_head || base_.contains(name) ? &changes_[name] : nullptr;
  }

  /// False if the adapter's tensor has no place in the model.
  [[gnu::cold]] bool add(const std::string& stored) {
    constexpr std::string_view prefix = "base_model.model.";
    std::string module = stored.substr(stored.starts_with(prefix) ? prefix.size() : 0);
    const bool is_embedding =
        remove_suffix(module, ".lora_embedding_A") || remove_suffix(module, ".lora_embedding_B");
    if (!is_embedding && !remove_suffix(module, ".lora_A.weight") && !remove_suffix(module, ".lora_B.weight"))
      return add_replacement(stored, module);

    std::string name = module + ".weight";
    change* target = change_of(name);
    if (target == nullptr) return false;
    target->a = target->b = stored;
    const std::size_t letter = stored.find_last_of("AB");
    target->a[letter] = 'A';
    target->b[letter] = 'B';
    target->is_embedding = is_embedding;
    target->rank = settings_.rank(module);
    target->scale = settings_.scale(module);
    const std::vector<std::int64_t> shape = info(name).shape;
    const std::vector<std::int64_t> a = adapter_.info(target->a).shape;
    const std::vector<std::int64_t> b = adapter_.info(target->b).shape;
    const bool fits =
        shape.size() == 2 && a.size() == 2 && b.size() == 2 && a[0] == b[1] &&
        std::cmp_equal(a[0], target->rank) && a[0] <= max_rank &&
        ((shape[0] == a[1] && shape[1] == b[0]) || (!is_embedding && shape[0] == b[0] && shape[1] == a[1]));
    require(fits, "the adapter's {} [{}] and {} [{}] do not fit {} [{}] at rank {}; the highest rank is {}",
            target->a, fmt::join(a, ", "), target->b, fmt::join(b, ", "), name, fmt::join(shape, ", "),
            target->rank, max_rank);
    has_transposed_linears_ = has_transposed_linears_ || (!is_embedding && shape[0] != b[0]);
    return true;
  }

  /// `modules_to_save`, trained biases and saved embeddings are stored whole.
  [[gnu::cold]] bool add_replacement(const std::string& stored, std::string name) {
    constexpr std::string_view wrapped = ".base_layer";
    if (const std::size_t at = name.rfind(wrapped); at != std::string::npos) name.erase(at, wrapped.size());
    change* target = change_of(name);
    if (target == nullptr) return false;
    target->replacement = stored;
    const std::vector<std::int64_t> shape = info(name).shape;
    const std::vector<std::int64_t> own = adapter_.info(stored).shape;
    require(own == shape, "the adapter's {} has shape [{}], but the model's {} has [{}]", stored,
            fmt::join(own, ", "), name, fmt::join(shape, ", "));
    return true;
  }

  /// The product is `b * a`, or its transpose for an embedding and for a linear stored as [in, out]. Only for
  /// a square linear does the shape not tell.
  [[gnu::cold]] void read_factors(change& target, const std::vector<std::int64_t>& shape,
                                  bool quantized) const {
    const bool transposed =
        target.is_embedding ||
        (shape[0] == shape[1] ? !quantized && (has_transposed_linears_ || settings_.fan_in_fan_out())
                              : shape[0] != adapter_.info(target.b).shape[0]);
    const auto matrix = [&](const std::string& name, std::size_t rows, std::size_t columns) {
      const std::vector<float> stored = detail::read_as_floats(adapter_, name, 0, rows * columns);
      std::vector<float> values(stored.size());
      for (std::size_t i = 0; i < values.size(); ++i)
        values[i] = stored[transposed ? (i % columns * rows) + (i / columns) : i];
      return values;
    };
    target.left = matrix(transposed ? target.a : target.b, shape[0], target.rank);
    target.right = matrix(transposed ? target.b : target.a, target.rank, shape[1]);
  }

  /// A row at a time, so that the result does not depend on how the tensor is read.
  static void add_product(const change& how, std::size_t first_row, std::size_t columns,
                          std::span<float> values) {
    using cpu_kernels::portable;
    std::vector<float> sums(columns);
    for (std::size_t row = 0; row * columns < values.size(); ++row) {
      std::ranges::fill(sums, 0.0F);
      for (std::size_t k = 0; k < how.rank; ++k) {
        const float left = how.left[((first_row + row) * how.rank) + k];
        const float* const right = &how.right[k * columns];
        std::size_t i = 0;
        for (; i + portable::lanes <= columns; i += portable::lanes)
          portable::fma(portable::all(left), portable::vector::load(right + i),
                        portable::vector::load(&sums[i]))
              .store(&sums[i]);
        for (; i < columns; ++i) sums[i] += left * right[i];
      }
      for (std::size_t i = 0; i < columns; ++i) values[(row * columns) + i] += how.scale * sums[i];
    }
  }

  static constexpr int max_rank = 4096;

  const tensor_source& base_;
  detail::lora_config settings_;
  detail::checkpoint_files adapter_;
  std::map<std::string, change> changes_;
  std::vector<std::string> unused_;
  std::string tied_embeddings_;
  bool has_transposed_linears_ = false;
};

}  // namespace stagecraft
