#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/host_device.hpp"

namespace stagecraft {

/// Quantised rows between a checkpoint and a back end's layout, row-major and a byte to each code. A value is
/// (the level of its code - its group's zero) * its group's scale.
struct coded_rows {
  int rows = 0;
  int columns = 0;
  int group = 0;                  ///< Columns that share a scale. A row's last group may be short.
  float* scales = nullptr;        ///< [rows][groups]
  std::uint8_t* zeros = nullptr;  ///< [rows][groups]; 0 unless the format `is_integer`.
  std::uint8_t* codes = nullptr;  ///< [rows][columns]

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int groups() const { return ceil_div(columns, group); }
  [[nodiscard]] std::size_t bytes() const { return std::size_t{1} * rows * (columns + (5 * groups())); }

  /// With its arrays in `bytes()` bytes from `start`, which is aligned for floats.
  [[nodiscard]] coded_rows placed_at(void* start) const {
    auto* const floats = static_cast<float*>(start);
    auto* const rest = reinterpret_cast<std::uint8_t*>(floats + (rows * groups()));
    return {rows, columns, group, floats, rest, rest + (rows * groups())};
  }

  [[nodiscard]] STAGECRAFT_HOST_DEVICE coded_rows part(int first, int count) const {
    return {count,
            columns,
            group,
            scales + (first * groups()),
            zeros + (first * groups()),
            codes + (first * columns)};
  }
};

/// One of the types of core/formats.hpp, as a value. Formats are told apart by their names.
struct weight_format {
  std::string_view name;
  int bits = 0;
  bool is_integer = false;  ///< A code is its own level.
  bool has_zeros = false;   ///< This and `group` are what `quantize` gives; a checkpoint may differ.
  int group = 0;
  float (*level)(unsigned code) = nullptr;
  /// Fills `to` from as many values. Null for a format that only packs them.
  void (*quantize)(const float* values, const coded_rows& to) = nullptr;

  [[nodiscard]] bool is_lossless() const { return quantize == nullptr; }
};

/// How one matrix is held.
struct weight_coding {
  /// A group is a whole row, or a multiple of this many columns.
  static constexpr int group_multiple = 32;

  const weight_format* format = nullptr;         ///< Null for plain values.
  int group = 0;                                 ///< 0 for a whole row.
  bool has_zeros = false;                        ///< If not, the zero of an integer format is 2 ^ (bits - 1).
  element_type scale_type = element_type::bf16;  ///< A type that holds every scale.
  bool stored = false;         ///< The checkpoint has the codes. If not, they are made at load.
  bool coarse_inputs = false;  ///< A product may round its input to 8 bits.

  [[nodiscard]] coded_rows shape(int rows, int columns) const {
    return {rows, columns, group > 0 ? group : columns};
  }
};

/// A coding, and for each column of the codes the column of the matrix that it stands for. `order` is empty
/// if they are the same.
struct matrix_coding {
  weight_coding coding;
  std::vector<int> order = {};
};

/// The values of one row.
inline void decode_row(const weight_format& format, const coded_rows& from, int row, float* values) {
  const coded_rows own = from.part(row, 1);
  for (int group = 0, column = 0; column < own.columns; ++group) {
    const int end = column + own.group < own.columns ? column + own.group : own.columns;
    for (; column < end; ++column)
      values[column] =
          (format.level(own.codes[column]) - static_cast<float>(own.zeros[group])) * own.scales[group];
  }
}

}  // namespace stagecraft
