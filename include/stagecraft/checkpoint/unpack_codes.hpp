#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

/// From packed words to row-major codes of a byte each.
namespace stagecraft::detail {

/// Stores the four nibbles at the bottom of each half of `halves`.
inline void store_nibbles(std::uint64_t halves, std::uint8_t* to) {
  halves &= 0x0000ffff0000ffffU;
  halves = (halves | (halves << 8U)) & 0x00ff00ff00ff00ffU;
  halves = (halves | (halves << 4U)) & 0x0f0f0f0f0f0f0f0fU;
  std::memcpy(to, &halves, sizeof(halves));
}

/// Words that each hold neighbouring columns, lowest bits first: [rows][count] or, if `transposed`, the
/// reverse. A block of those is whole cache lines on both sides.
inline void unpack_words(const std::uint32_t* words, bool transposed, int bits, std::size_t rows,
                         std::size_t count, std::uint8_t* to) {
  constexpr std::size_t block = 16;
  const std::size_t block_words = transposed ? block : count;
  const std::size_t step = transposed ? rows : 1;
  for (std::size_t top = 0; top < rows; top += block) {
    for (std::size_t left = 0; left < count; left += block_words) {
      const std::size_t right = std::min(left + block_words, count);
      for (std::size_t row = top; row < std::min(top + block, rows); ++row) {
        const std::uint32_t* const own = words + (transposed ? row : row * count);
        std::uint8_t* const codes = to + (row * count * (32 / bits));
        if (bits == 8) {
          for (std::size_t i = left; i < right; ++i) std::memcpy(codes + (4 * i), own + (i * step), 4);
        } else {
          for (std::size_t i = left; i < right; ++i) {
            const std::uint64_t word = own[i * step];
            store_nibbles((word & 0xffffU) | (word >> 16U << 32U), codes + (8 * i));
          }
        }
      }
    }
  }
}

/// The nibble of an AWQ word that holds one of its eight rows.
constexpr int awq_nibble(int row) { return (row / 2) + (row % 2 * 4); }

/// AWQ's words, [columns][rows / 8]. Both are multiples of 8, and 8 x 8 nibbles are transposed at a time.
inline void unpack_awq(const std::uint32_t* words, std::size_t rows, std::size_t columns, std::uint8_t* to) {
  const auto exchange = [](std::uint64_t& low, std::uint64_t& high, unsigned shift, std::uint64_t mask) {
    const std::uint64_t differing = ((low >> shift) ^ high) & mask;
    high ^= differing;
    low ^= differing << shift;
  };
  constexpr std::size_t block = 64;
  const std::size_t step = rows / 8;
  for (std::size_t left = 0; left < columns; left += block) {
    for (std::size_t word = 0; word < step; ++word) {
      for (std::size_t column = left; column < std::min(left + block, columns); column += 8) {
        const std::uint32_t* const own = words + (column * step) + word;
        std::uint64_t a = own[0] | (std::uint64_t{own[4 * step]} << 32U);
        std::uint64_t b = own[step] | (std::uint64_t{own[5 * step]} << 32U);
        std::uint64_t c = own[2 * step] | (std::uint64_t{own[6 * step]} << 32U);
        std::uint64_t d = own[3 * step] | (std::uint64_t{own[7 * step]} << 32U);
        exchange(a, b, 4, 0x0f0f0f0f0f0f0f0fU);
        exchange(c, d, 4, 0x0f0f0f0f0f0f0f0fU);
        exchange(a, c, 8, 0x00ff00ff00ff00ffU);
        exchange(b, d, 8, 0x00ff00ff00ff00ffU);
        const auto store_two = [&](std::uint64_t both, std::size_t row) {
          store_nibbles(both, to + (((8 * word) + row) * columns) + column);
          store_nibbles(both >> 16U, to + (((8 * word) + row + 1) * columns) + column);
        };
        store_two(a, 0);
        store_two(b, 2);
        store_two(c, 4);
        store_two(d, 6);
      }
    }
  }
}

/// Adds 2 ^ (bits - 1) to signed bytes. False if one of them needs more bits.
inline bool make_unsigned(std::uint8_t* codes, std::size_t count, int bits) {
  std::size_t i = 0;
  for (std::uint64_t word = 0; bits == 8 && i + sizeof(word) <= count; i += sizeof(word)) {
    std::memcpy(&word, codes + i, sizeof(word));
    word ^= 0x8080808080808080U;
    std::memcpy(codes + i, &word, sizeof(word));
  }
  unsigned all = 0;
  for (; i < count; ++i) all |= codes[i] += 1U << (bits - 1);
  return all >> bits == 0;
}

}  // namespace stagecraft::detail
