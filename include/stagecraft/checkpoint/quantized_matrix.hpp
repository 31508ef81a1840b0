#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "stagecraft/checkpoint/coded_source.hpp"
#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/checkpoint/grid_reader.hpp"
#include "stagecraft/checkpoint/unpack_codes.hpp"

namespace stagecraft::detail {

enum class code_packing : std::uint8_t { bytes, signed_bytes, words, awq };

/// Where a checkpoint holds one matrix's codes, scales and zeros, and how to read them.
struct quantized_matrix : coded_matrix {
  /// Each column's group, if the groups are uneven. `coded` then gives each column a group of its own.
  std::vector<int> group_of;
  code_packing packing = code_packing::bytes;
  stored_grid codes;
  stored_grid scales;
  stored_grid zeros;                 ///< Words of several rows, or signed bytes.
  std::uint32_t added_to_zeros = 0;  ///< To a whole word, as a zero of 0 borrowed from its neighbour.

  /// As `tensor_source::read_codes`, for a rectangle that has been checked.
  void read(const grid_reader& reader, int first_row, int first_column, const coded_rows& to) const {
    read_codes(reader, first_row, first_column, to);
    const int group = coded.coding.group;
    if (group_of.empty()) return read_groups(reader, first_row, group > 0 ? first_column / group : 0, to);
    const int groups = *std::ranges::max_element(group_of) + 1;
    std::vector<float> all_scales(groups);
    std::vector<std::uint8_t> all_zeros(groups);
    for (int row = 0; row < to.rows; ++row) {
      read_groups(reader, first_row + row, 0, {1, groups, 1, all_scales.data(), all_zeros.data()});
      for (int i = 0; i < to.columns; ++i) {
        to.part(row, 1).scales[i] = all_scales[group_of[first_column + i]];
        to.part(row, 1).zeros[i] = all_zeros[group_of[first_column + i]];
      }
    }
  }

 private:
  /// The items of a grid for some of the matrix's rows, and for `count` items of each from the `first`.
  struct window {
    window(const stored_grid& grid, int first_row, int row_count, int first, int count)
        : rows_per_item(grid.rows_per_item),
          top(first_row / rows_per_item),
          height(((first_row + row_count - 1) / rows_per_item) + 1 - top),
          items(height * count),
          row_step(grid.transposed ? 1 : count),
          step(grid.transposed ? height : 1) {
      const std::size_t left = first;
      const std::size_t size = grid.item_bytes;
      place = grid.transposed ? grid_reader::rectangle{left, left + count, top * size, (top + height) * size}
                              : grid_reader::rectangle{top, top + height, left * size, (left + count) * size};
    }

    [[nodiscard]] std::size_t start_of(int row) const { return ((row / rows_per_item) - top) * row_step; }

    [[nodiscard]] std::vector<std::uint32_t> read(const grid_reader& reader, const stored_grid& grid) const {
      std::vector<std::uint32_t> words(ceil_div<std::size_t>(place.bytes(), 4));
      reader.read(grid, place, reinterpret_cast<std::byte*>(words.data()));
      return words;
    }

    int rows_per_item;
    std::size_t top, height, items, row_step, step;
    grid_reader::rectangle place = {};
  };

  [[nodiscard]] int bits() const { return coded.coding.format->bits; }

  /// Of a rectangle of whole words, in the stored order.
  void unpack(const grid_reader& reader, int top, int height, int left, int width, std::uint8_t* to) const {
    const int per_item = packing == code_packing::words ? 32 / bits() : 1;
    const window part(codes, top, height, left / per_item, width / per_item);
    if (packing == code_packing::awq) return unpack_awq(part.read(reader, codes).data(), height, width, to);
    if (packing == code_packing::words)
      return unpack_words(part.read(reader, codes).data(), codes.transposed, bits(), height, width / per_item,
                          to);
    reader.read(codes, part.place, reinterpret_cast<std::byte*>(to));
    if (packing == code_packing::signed_bytes) require_narrow(make_unsigned(to, part.items, bits()), codes);
  }

  void require_narrow(bool fits, const stored_grid& grid) const {
    require(fits, "tensor {} has a value that needs more than {} bits", grid.name, bits());
  }

  void read_codes(const grid_reader& reader, int first_row, int first_column, const coded_rows& to) const {
    const bool reorders = !coded.order.empty();
    const int unit = packing == code_packing::words || packing == code_packing::awq ? 32 / bits() : 1;
    const int top = first_row / codes.rows_per_item * codes.rows_per_item;
    const int height = round_up(first_row + to.rows, codes.rows_per_item) - top;
    const int left = reorders ? 0 : first_column / unit * unit;
    const int width = round_up(reorders ? columns : first_column + to.columns, unit) - left;
    if (!reorders && height == to.rows && width == to.columns)
      return unpack(reader, top, height, left, width, to.codes);
    std::vector<std::uint8_t> all(static_cast<std::size_t>(height) * width);
    unpack(reader, top, height, left, width, all.data());
    for (int row = 0, count = to.columns; row < to.rows; ++row) {
      const std::uint8_t* const from = &all[static_cast<std::size_t>(first_row - top + row) * width];
      std::uint8_t* const own = to.part(row, 1).codes;
      if (reorders) {
        const int* const order = &coded.order[first_column];
        for (int i = 0; i < count; ++i) own[i] = from[order[i]];
      } else {
        std::memcpy(own, from + first_column - left, count);
      }
    }
  }

  void read_groups(const grid_reader& reader, int first_row, int first_group, const coded_rows& to) const {
    const std::size_t groups = to.groups();
    const window part(scales, first_row, to.rows, first_group, to.groups());
    std::vector<float> values(part.items);
    convert(part.read(reader, scales).data(), coded.coding.scale_type, values.data(), element_type::f32,
            values.size());
    for (int row = 0; row < to.rows; ++row) {
      const float* const from = &values[part.start_of(first_row + row)];
      for (std::size_t i = 0; i < groups; ++i) to.scales[(row * groups) + i] = from[i * part.step];
    }
    if (coded.coding.has_zeros) return read_zeros(reader, first_row, first_group, to);
    std::memset(to.zeros, coded.coding.format->is_integer ? 1 << (bits() - 1) : 0, to.rows * groups);
  }

  void read_zeros(const grid_reader& reader, int first_row, int first_group, const coded_rows& to) const {
    const std::size_t groups = to.groups();
    const window part(zeros, first_row, to.rows, first_group, to.groups());
    const std::vector<std::uint32_t> words = part.read(reader, zeros);
    const auto* const bytes = reinterpret_cast<const std::uint8_t*>(words.data());
    const bool is_packed = zeros.item_bytes == sizeof(words[0]);
    const unsigned mask = (1U << bits()) - 1;
    for (int row = 0; row < to.rows; ++row) {
      const std::size_t start = part.start_of(first_row + row);
      const int within = (first_row + row) % (32 / bits());
      const int shift = bits() * (packing == code_packing::awq ? awq_nibble(within) : within);
      std::uint8_t* const own = to.zeros + (row * groups);
      for (std::size_t i = 0, at = start; i < groups; ++i, at += part.step)
        own[i] = is_packed ? ((words[at] + added_to_zeros) >> shift) & mask : bytes[at];
    }
    if (!is_packed) require_narrow(make_unsigned(to.zeros, to.rows * groups, bits()), zeros);
  }
};

}  // namespace stagecraft::detail
