#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "stagecraft/core/host_device.hpp"

/// 16 x 64 bf16 values in `packed_format`. A value's size is its high byte without the sign, and most sizes
/// lie within a window of eight. So each value keeps its low byte, its sign and three bits that say where in
/// the window. Those give the low bits of any size right. A value outside the window is an escape, whose
/// other four bits are mended: from a record beside the chunk or, if that has too little room, from a spare
/// plane.
namespace stagecraft::packed_chunk {

inline constexpr int rows = 16;
inline constexpr int columns = 64;
inline constexpr int window = 8;
inline constexpr int sizes = 128;
inline constexpr int most_escapes = 7;

inline constexpr int record_bytes = 2 * (1 + most_escapes);
inline constexpr int spare_bytes = rows * columns * 4 / 8;

STAGECRAFT_HOST_DEVICE constexpr std::uint32_t size_of(std::uint32_t bits) { return (bits >> 8U) % sizes; }

/// Whether all but a few of the chunks of some rows of `length` values can do without the spare plane.
[[gnu::cold]] inline bool mostly_fit(std::span<const float> values, std::size_t length) {
  std::size_t overflowing = 0;
  for (std::size_t first = 0; first < length; first += columns) {
    std::array<int, sizes + 1> below{};
    for (std::size_t row = 0; row < values.size(); row += length) {
      for (const float value : values.subspan(row + first, std::min<std::size_t>(columns, length - first)))
        ++below.at(1 + size_of(std::bit_cast<std::uint32_t>(value) >> 16U));
    }
    int most_inside = 0;
    for (int i = 1; i <= sizes; ++i) {
      below.at(i) += below.at(i - 1);
      most_inside = std::max(most_inside, below.at(i) - below.at(std::max(0, i - window)));
    }
    if (below.back() - most_inside > most_escapes) ++overflowing;
  }
  return overflowing * 20 <= ceil_div<std::size_t>(length, columns);
}

}  // namespace stagecraft::packed_chunk
