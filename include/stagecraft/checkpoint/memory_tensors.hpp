#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"

namespace stagecraft {

/// Named fp32 tensors in memory.
class memory_tensors final : public tensor_source {
 public:
  /// Takes the place of any tensor of that name.
  void add(const std::string& name, std::vector<std::int64_t> shape, std::vector<float> values) {
    tensor_info about{element_type::f32, std::move(shape)};
    require(std::ranges::all_of(about.shape, [](std::int64_t extent) { return extent >= 0; }) &&
                about.size_bytes() == values.size() * sizeof(float),
            "tensor {} has shape [{}] and {} values", name, fmt::join(about.shape, ", "), values.size());
    tensors_[name] = {std::move(about), std::move(values)};
  }

  [[nodiscard]] std::vector<std::string> names() const override {
    std::vector<std::string> all;
    all.reserve(tensors_.size());
    for (const auto& [name, held] : tensors_) all.push_back(name);
    return all;
  }

  [[nodiscard]] bool contains(const std::string& name) const override { return tensors_.contains(name); }
  [[nodiscard]] tensor_info info(const std::string& name) const override { return find(name).about; }

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    const auto all = std::as_bytes(std::span(find(name).values));
    detail::require_inside(name, all.size(), offset_bytes, bytes.size());
    std::ranges::copy(all.subspan(offset_bytes, bytes.size()), bytes.begin());
  }

 private:
  struct held_tensor {
    tensor_info about;
    std::vector<float> values;
  };

  [[nodiscard]] const held_tensor& find(const std::string& name) const {
    require(contains(name), "there is no tensor {} in memory", name);
    return tensors_.at(name);
  }

  std::map<std::string, held_tensor> tensors_;
};

}  // namespace stagecraft
