#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"

namespace stagecraft::detail {

/// Passes on another source, which must outlive it. A derived class overrides what it changes.
class wrapping_source : public tensor_source {
 public:
  explicit wrapping_source(const tensor_source& base) : base_(base) {}

  [[nodiscard]] std::vector<std::string> names() const override { return base_.names(); }
  [[nodiscard]] bool contains(const std::string& name) const override { return base_.contains(name); }
  [[nodiscard]] tensor_info info(const std::string& name) const override { return base_.info(name); }
  [[nodiscard]] raw_tensor_info raw_info(const std::string& name) const override {
    return base_.raw_info(name);
  }
  [[nodiscard]] bool is_quantized(const std::string& name) const override { return base_.is_quantized(name); }

  [[nodiscard]] std::optional<matrix_coding> coding(const std::string& name) const override {
    return base_.coding(name);
  }

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    base_.read(name, offset_bytes, bytes);
  }

  void read_codes(const std::string& name, int first_row, int first_column,
                  const coded_rows& to) const override {
    base_.read_codes(name, first_row, first_column, to);
  }

 protected:
  const tensor_source& base_;
};

}  // namespace stagecraft::detail
