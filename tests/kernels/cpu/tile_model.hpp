#pragma once

#include <array>
#include <cstdint>
#include <cstring>

namespace stagecraft::test {

/// TILEZERO, TILELOADD, TILESTORED and TDPBSUD as Intel's manual defines them, on tiles of 16 rows of 64
/// bytes.
class tile_model {
 public:
  template <int Tile>
  static void zero() {
    tiles[Tile] = {};
  }

  template <int Tile>
  static void load(const void* from, std::int64_t stride) {
    for (int row = 0; row < 16; ++row)
      std::memcpy(tiles[Tile][row].data(), static_cast<const char*>(from) + (row * stride), 64);
  }

  template <int Tile>
  static void store(void* to, std::int64_t stride) {
    for (int row = 0; row < 16; ++row)
      std::memcpy(static_cast<char*>(to) + (row * stride), tiles[Tile][row].data(), 64);
  }

  template <int Sums, int Signed, int Unsigned>
  static void add_product() {
    multiply(tiles[Sums], tiles[Signed], tiles[Unsigned]);
  }

 private:
  using tile = std::array<std::array<std::uint32_t, 16>, 16>;

  [[gnu::noinline]] static void multiply(tile& sums, const tile& first, const tile& second) {
    for (int m = 0; m < 16; ++m) {
      for (int k = 0; k < 16; ++k) {
        for (int n = 0; n < 16; ++n) {
          for (int bit = 0; bit < 32; bit += 8)
            sums[m][n] +=
                static_cast<std::int8_t>(first[m][k] >> bit) * static_cast<std::uint8_t>(second[k][n] >> bit);
        }
      }
    }
  }

  static inline thread_local std::array<tile, 8> tiles;
};

}  // namespace stagecraft::test
