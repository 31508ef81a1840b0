#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"

namespace stagecraft::detail {

/// Several sources as one. The last that has a name gives it.
class stacked_tensors final : public tensor_source {
 public:
  stacked_tensors(const tensor_source& base, std::span<const std::shared_ptr<const tensor_source>> above)
      : base_(base), above_(above) {
    for (const auto& source : above_) require(source != nullptr, "extra_weights holds a null source");
  }

  [[gnu::cold]] [[nodiscard]] std::vector<std::string> names() const override {
    std::set<std::string> all;
    for (const std::string& name : base_.names()) all.insert(name);
    for (const auto& source : above_) {
      for (const std::string& name : source->names()) all.insert(name);
    }
    return {all.begin(), all.end()};
  }

  [[nodiscard]] bool contains(const std::string& name) const override { return owner(name).contains(name); }
  [[nodiscard]] tensor_info info(const std::string& name) const override { return owner(name).info(name); }

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    owner(name).read(name, offset_bytes, bytes);
  }

  [[nodiscard]] bool is_quantized(const std::string& name) const override {
    return owner(name).is_quantized(name);
  }

  [[nodiscard]] std::optional<matrix_coding> coding(const std::string& name) const override {
    return owner(name).coding(name);
  }

  void read_codes(const std::string& name, int first_row, int first_column,
                  const coded_rows& to) const override {
    owner(name).read_codes(name, first_row, first_column, to);
  }

 private:
  [[nodiscard]] const tensor_source& owner(const std::string& name) const {
    const tensor_source* found = &base_;
    for (const auto& source : above_) found = source->contains(name) ? source.get() : found;
    return *found;
  }

  const tensor_source& base_;
  std::span<const std::shared_ptr<const tensor_source>> above_;
};

}  // namespace stagecraft::detail
