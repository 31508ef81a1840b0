#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "stagecraft/kernels/cpu/routines.hpp"

/// Moves rows of codes into and out of a `coded_matrix`.
namespace stagecraft::cpu_kernels {

/// One group of one row.
struct stored_group {
  std::byte* scale;
  std::byte* zero;  ///< Null if the matrix has none.
  std::byte* words;

  stored_group(const coded_matrix& matrix, int row, int index) {
    std::byte* const header = matrix.at(row / panel_rows, index * matrix.group);
    const int lane = row % panel_rows;
    scale = header + (lane * size_of(matrix.scale_type));
    zero = matrix.zeros_at > 0 ? header + matrix.zeros_at + lane : nullptr;
    words = header + matrix.header_bytes + (lane * word_bytes);
  }

  void set_codes(int bits, const std::uint8_t* codes, int count) const {
    const int whole = count / 8 * 8;
    for (int i = 0; i < whole; i += 8) set_eight(bits, i, codes + i);
    if (whole == count) return;
    std::array<std::uint8_t, 8> last{};
    std::copy(codes + whole, codes + count, last.begin());
    set_eight(bits, whole, last.data());
  }

  [[nodiscard]] std::uint8_t code(int bits, unsigned column) const {
    const auto byte = static_cast<unsigned>(words[(column * bits / 32 * panel_word_bytes) + (column % 4)]);
    return bits == 8 ? byte : (byte >> (column & 4U)) & 15U;
  }

 private:
  void set_eight(int bits, unsigned column, const std::uint8_t* codes) const {
    std::array<std::uint32_t, 2> both;
    std::memcpy(both.data(), codes, sizeof(both));
    std::byte* const to = words + (column * bits * (panel_rows / 8));
    const std::uint32_t first = bits == 8 ? both[0] : both[0] | (both[1] << 4U);
    std::memcpy(to, &first, word_bytes);
    if (bits == 8) std::memcpy(to + panel_word_bytes, &both[1], word_bytes);
  }
};

inline void store_band(const weight_band& band, const coded_rows& from, const routines& math) {
  const coded_matrix matrix(band.target);
  for (int own = 0; own < from.rows; ++own) {
    const coded_rows source = from.part(own, 1);
    const int row = stored_row(band.target, band.row_of(own));
    std::array<float, chunk_columns> scales{};
    for (int index = 0, column = 0; column < from.columns; ++index, column += from.group) {
      const stored_group group(matrix, row, index);
      scales[0] = source.scales[index];
      math.narrow(scales.data(), 1, matrix.scale_type, group.scale, 0);
      if (group.zero != nullptr) *group.zero = std::byte{source.zeros[index]};
      group.set_codes(matrix.bits, source.codes + column, std::min(from.group, from.columns - column));
    }
  }
}

/// Fills the one row of `to`.
inline void load_coded_row(const coded_matrix& matrix, int row, const coded_rows& to, const routines& math) {
  std::array<float, chunk_columns> scales;
  for (int index = 0, column = 0; column < to.columns; ++index, column += to.group) {
    const stored_group group(matrix, row, index);
    math.widen(group.scale, matrix.scale_type, 1, scales.data());
    to.scales[index] = scales[0];
    to.zeros[index] = group.zero != nullptr ? static_cast<int>(*group.zero) : matrix.common_zero;
    const int count = std::min(to.group, to.columns - column);
    for (int i = 0; i < count; ++i) to.codes[column + i] = group.code(matrix.bits, i);
  }
}

}  // namespace stagecraft::cpu_kernels
