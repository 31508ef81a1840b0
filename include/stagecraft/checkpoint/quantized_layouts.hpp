#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/quantization.hpp"
#include "stagecraft/checkpoint/quantized_matrix.hpp"
#include "stagecraft/checkpoint/stored_tensor.hpp"

namespace stagecraft::detail {

/// Finds a module's matrix among its tensors. Throws, naming one, unless they are what a scheme implies.
class layout_finder {
 public:
  [[gnu::cold]] static quantized_matrix find(const tensor_source& source, const quantization& settings,
                                             const quant_scheme& scheme, const std::string& module) {
    layout_finder finder(source, scheme, module);
    if (settings.method == quant_method::gptq || settings.method == quant_method::awq) {
      finder.find_transposed(settings);
    } else {
      finder.find_row_major();
    }
    return std::move(finder.matrix_);
  }

 private:
  using extents = std::vector<std::int64_t>;

  struct found_tensor : raw_tensor_info {
    std::string name;
  };

  layout_finder(const tensor_source& source, const quant_scheme& scheme, const std::string& module)
      : source_(source), scheme_(scheme), prefix_(module + "."), per_word_(32 / scheme.format->bits) {}

  [[nodiscard]] bool has(const char* child) const { return source_.contains(prefix_ + child); }

  [[gnu::cold]] [[nodiscard]] found_tensor tensor(const char* child,
                                                  std::initializer_list<std::string_view> dtypes) const {
    found_tensor found{source_.raw_info(prefix_ + child), prefix_ + child};
    require(std::ranges::count(dtypes, found.dtype) > 0, "tensor {} is stored as {}; expected {}", found.name,
            found.dtype, fmt::join(dtypes, " or "));
    return found;
  }

  [[gnu::cold]] static void require_shape(const found_tensor& found, const extents& shape) {
    require(found.shape == shape, "tensor {} has shape [{}]; its quantisation implies [{}]", found.name,
            fmt::join(found.shape, ", "), fmt::join(shape, ", "));
  }

  /// The matrix has `rows_per_item` and `columns_per_item` for each of `shape`.
  [[gnu::cold]] void set_size(const std::string& name, extents shape, bool transposed = false,
                              int rows_per_item = 1, int columns_per_item = 1) {
    const auto fits = [](std::int64_t extent) { return extent > 0 && extent <= 1 << 24; };
    require(shape.size() == 2 && fits(shape[0]) && fits(shape[1]),
            "tensor {} implies shape [{}]; expected a matrix", name, fmt::join(shape, ", "));
    matrix_.rows = static_cast<int>(shape[transposed ? 1 : 0]) * rows_per_item;
    matrix_.columns = static_cast<int>(shape[transposed ? 0 : 1]) * columns_per_item;
    matrix_.coded.coding = {scheme_.format, scheme_.group_for(matrix_.columns)};
  }

  [[nodiscard]] int groups() const { return matrix_.coded.coding.shape(1, matrix_.columns).groups(); }

  /// Of `count` items for each `rows_per_item` rows. One of a single item for each row may be flat.
  [[gnu::cold]] [[nodiscard]] stored_grid grid(const found_tensor& found, bool transposed, int rows_per_item,
                                               int count) const {
    const std::int64_t height = ceil_div(matrix_.rows, rows_per_item);
    const extents shape = transposed ? extents{count, height} : extents{height, count};
    const bool is_flat =
        count == 1 && (found.shape == extents{height} || (height == 1 && found.shape.empty()));
    if (!is_flat) require_shape(found, shape);
    const std::size_t size = *dtype_bits(found.dtype) / 8;
    return {found.name, transposed, rows_per_item, size, static_cast<std::size_t>(shape[0]), shape[1] * size};
  }

  [[gnu::cold]] [[nodiscard]] std::vector<std::int64_t> integers(const char* child, int count) const {
    const found_tensor found = tensor(child, {"I32", "I64"});
    require_shape(found, {count});
    std::vector<std::int64_t> wide(found.dtype == "I64" ? count : 0);
    std::vector<std::int32_t> narrow(count - wide.size());
    source_.read(
        found.name, 0,
        wide.empty() ? std::as_writable_bytes(std::span(narrow)) : std::as_writable_bytes(std::span(wide)));
    wide.insert(wide.end(), narrow.begin(), narrow.end());
    return wide;
  }

  /// GPTQ and AWQ.
  [[gnu::cold]] void find_transposed(const quantization& settings) {
    const bool is_awq = settings.method == quant_method::awq;
    const found_tensor codes = tensor("qweight", {"I32"});
    set_size(codes.name, codes.shape, true, is_awq ? per_word_ : 1, is_awq ? 1 : per_word_);
    require(matrix_.columns % per_word_ == 0, "tensor {} has {} inputs; expected a multiple of {}",
            codes.name, matrix_.columns, per_word_);
    matrix_.packing = is_awq ? code_packing::awq : code_packing::words;
    matrix_.codes = grid(codes, true, is_awq ? per_word_ : 1, static_cast<int>(codes.shape[0]));
    find_scales("scales", true);
    if (settings.zeros_less_one) matrix_.added_to_zeros = per_word_ == 8 ? 0x11111111U : 0x01010101U;
    set_zeros(grid(tensor("qzeros", {"I32"}), true, per_word_, groups()));
    find_order("g_idx");
  }

  /// FP8 and compressed-tensors.
  [[gnu::cold]] void find_row_major() {
    const bool is_integer = scheme_.format->is_integer;
    if (has("weight_packed")) {
      require(is_integer, "tensor {}weight_packed holds integers; expected floats", prefix_);
      set_size(prefix_ + "weight_shape", integers("weight_shape", 2));
      matrix_.packing = code_packing::words;
      matrix_.codes = grid(tensor("weight_packed", {"I32"}), false, 1, ceil_div(matrix_.columns, per_word_));
    } else {
      const found_tensor codes = tensor("weight", {is_integer ? "I8" : "F8_E4M3"});
      set_size(codes.name, codes.shape);
      matrix_.packing = is_integer ? code_packing::signed_bytes : code_packing::bytes;
      matrix_.codes = grid(codes, false, 1, matrix_.columns);
    }
    find_scales(has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale", false);
    if (is_integer && (!scheme_.symmetric || has("weight_zero_point"))) {
      const found_tensor zeros = tensor("weight_zero_point", {"I32", "I8"});
      set_zeros(
          grid(zeros, false, zeros.dtype == "I32" ? per_word_ : matrix_.scales.rows_per_item, groups()));
    }
    find_order("weight_g_idx");
  }

  [[gnu::cold]] void find_scales(const char* child, bool transposed) {
    const found_tensor scales = tensor(child, {"F32", "BF16", "F16"});
    const bool is_one =
        !transposed && scheme_.group == 0 && std::ranges::count(scales.shape, 1) == std::ssize(scales.shape);
    matrix_.scales = grid(scales, transposed, is_one ? matrix_.rows : scheme_.block_rows, groups());
    matrix_.coded.coding.scale_type = source_.info(scales.name).type;
  }

  /// A config that says "symmetric" is believed only if every zero is in the middle.
  [[gnu::cold]] void set_zeros(const stored_grid& zeros) {
    matrix_.zeros = zeros;
    matrix_.coded.coding.has_zeros = true;
    if (!scheme_.symmetric) return;
    const unsigned middle = (per_word_ == 8 ? 0x88U : 0x80U) - (matrix_.added_to_zeros & 0xffU);
    std::vector<std::byte> bytes(zeros.lines * zeros.line_bytes);
    source_.read(zeros.name, 0, bytes);
    matrix_.coded.coding.has_zeros = bytes[0] != static_cast<std::byte>(zeros.item_bytes == 1 ? 0 : middle) ||
                                     std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) != 0;
  }

  void find_order(const char* child) {
    if (!has(child)) return;
    const std::vector<std::int64_t> group_of = integers(child, matrix_.columns);
    // One that was never filled in is all -1 in compressed-tensors, and all 0 in GPTQ.
    if (std::ranges::count(group_of, -1) == matrix_.columns ||
        std::ranges::count(group_of, 0) == matrix_.columns)
      return;
    const coded_rows row = matrix_.coded.coding.shape(1, matrix_.columns);
    std::vector<int> order(row.columns);
    std::vector<int> sizes(row.groups());
    bool is_even = true;
    for (int column = 0; column < row.columns; ++column) {
      const std::int64_t group = group_of[column];
      require(group >= 0 && group < std::ssize(sizes), "tensor {}{} puts input {} in group {}; there are {}",
              prefix_, child, column, group, sizes.size());
      const std::int64_t place = (group * row.group) + sizes[group]++;
      is_even = is_even && sizes[group] <= row.group && place < row.columns;
      if (is_even) order[place] = column;
    }
    if (!is_even) {
      matrix_.group_of.assign(group_of.begin(), group_of.end());
      matrix_.coded.coding.group = 1;
    } else if (!std::ranges::is_sorted(order)) {
      matrix_.coded.order = std::move(order);
    }
  }

  const tensor_source& source_;
  const quant_scheme& scheme_;
  std::string prefix_;
  int per_word_;
  quantized_matrix matrix_;
};

}  // namespace stagecraft::detail
