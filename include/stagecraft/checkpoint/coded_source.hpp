#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/wrapping_source.hpp"

namespace stagecraft::detail {

struct coded_matrix {
  int rows = 0;
  int columns = 0;
  matrix_coding coded;
};

/// Gives some matrices as codes, and as the fp32 values that those stand for. All else is its base's.
class coded_source : public wrapping_source {
 public:
  using wrapping_source::wrapping_source;

  [[nodiscard]] tensor_info info(const std::string& name) const override {
    const coded_matrix* own = find(name);
    return own != nullptr ? tensor_info{element_type::f32, {own->rows, own->columns}} : base_.info(name);
  }

  [[nodiscard]] raw_tensor_info raw_info(const std::string& name) const override {
    return find(name) != nullptr ? raw_tensor_info::of(info(name)) : base_.raw_info(name);
  }

  [[nodiscard]] bool is_quantized(const std::string& name) const override {
    return find(name) != nullptr || base_.is_quantized(name);
  }

  [[nodiscard]] std::optional<matrix_coding> coding(const std::string& name) const override {
    const coded_matrix* own = find(name);
    if (own == nullptr) return base_.coding(name);
    return own->coded.coding.group == 1 ? std::nullopt : std::optional(own->coded);
  }

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    const coded_matrix* own = find(name);
    if (own == nullptr) return base_.read(name, offset_bytes, bytes);
    require_inside(name, info(name).size_bytes(), offset_bytes, bytes.size());
    const auto& [coding, order] = own->coded;
    const std::size_t row_bytes = sizeof(float) * own->columns;
    const std::size_t most_rows = ceil_div(std::size_t{4} << 20U, row_bytes);
    std::vector<float> values(own->columns);
    std::vector<float> placed(order.size());
    std::vector<float> room;
    while (!bytes.empty()) {
      const std::size_t rows =
          std::min(most_rows, ceil_div((offset_bytes % row_bytes) + bytes.size(), row_bytes));
      coded_rows codes = coding.shape(static_cast<int>(rows), own->columns);
      room.resize(ceil_div(codes.bytes(), sizeof(float)));
      codes = codes.placed_at(room.data());
      fill(name, *own, static_cast<int>(offset_bytes / row_bytes), 0, codes);
      for (int row = 0; row < codes.rows; ++row) {
        decode_row(*coding.format, codes, row, values.data());
        for (std::size_t i = 0; i < order.size(); ++i) placed[order[i]] = values[i];
        const auto rest =
            std::as_bytes(std::span(order.empty() ? values : placed)).subspan(offset_bytes % row_bytes);
        const std::size_t count = std::min(rest.size(), bytes.size());
        std::memcpy(bytes.data(), rest.data(), count);
        bytes = bytes.subspan(count);
        offset_bytes += count;
      }
    }
  }

  void read_codes(const std::string& name, int first_row, int first_column,
                  const coded_rows& to) const override {
    const coded_matrix* own = find(name);
    if (own == nullptr) return base_.read_codes(name, first_row, first_column, to);
    const int group = own->coded.coding.group;
    require(group != 1, "tensor {} has no codes", name);
    require(std::min({first_row, first_column, to.rows, to.columns}) >= 0 &&
                to.rows <= own->rows - first_row && to.columns <= own->columns - first_column,
            "cannot read {} x {} codes from row {} and column {} of tensor {}, which has {} x {}", to.rows,
            to.columns, first_row, first_column, name, own->rows, own->columns);
    if (to.rows == 0 || to.columns == 0) return;
    require(group == 0 ? to.group >= to.columns : to.group == group && first_column % group == 0,
            "cannot read groups of {} from column {} of tensor {}, whose groups have {}", to.group,
            first_column, name, group == 0 ? own->columns : group);
    fill(name, *own, first_row, first_column, to);
  }

 private:
  /// Null for a tensor of the base. A matrix with a group to each column gives only its values.
  [[nodiscard]] virtual const coded_matrix* find(const std::string& name) const = 0;

  /// The rectangle lies inside the matrix and is not empty.
  virtual void fill(const std::string& name, const coded_matrix& matrix, int first_row, int first_column,
                    const coded_rows& to) const = 0;
};

}  // namespace stagecraft::detail
