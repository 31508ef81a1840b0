#pragma once

#ifdef __x86_64__

#include <array>
#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cpu/routines.hpp"

/// The bf16 product on AMX tiles. It serves one row too, since vector instructions sum in another order.
/// The instructions are spelt in assembly: the intrinsics of g++ do not say which memory they touch.
namespace stagecraft::cpu_kernels::amx {

inline constexpr int tile_rows = 16;
inline constexpr int group_rows = 2 * tile_rows;

/// Gives all eight tiles 16 rows of 64 bytes.
inline void configure() {
  alignas(cache_line) static constexpr std::array<std::uint8_t, 64> settings = [] {
    std::array<std::uint8_t, 64> bytes{1};
    for (int tile = 0; tile < 8; ++tile) {
      bytes.at(16 + (2 * tile)) = cache_line;
      bytes.at(48 + tile) = tile_rows;
    }
    return bytes;
  }();
  asm volatile("ldtilecfg %0" : : "m"(settings));
}

inline void release() { asm volatile("tilerelease"); }

template <int Tile>
void load(const void* from, std::int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
void store(void* to, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

/// For what is read once, and should leave the first-level cache to the weights.
template <int Tile>
void stream(const void* from) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(std::int64_t{cache_line}), "i"(Tile)
               : "memory");
}

template <int Sums, int Input, int Weights>
void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Input), "i"(Weights));
}

template <int Tile>
float* sums_of(const product& job) {
  return job.sums + (Tile / 2 * tile_rows * job.row_stride) + (Tile % 2 * job.half_stride);
}

template <int Tile>
void begin_sums(const product& job) {
  if (job.resume) return load<Tile>(sums_of<Tile>(job), sizeof(float) * job.row_stride);
  zero<Tile>();
}

template <int Tile>
void store_sums(const product& job) {
  store<Tile>(sums_of<Tile>(job), sizeof(float) * job.row_stride);
}

/// Tiles 0 to 3 hold sums, 4 and 5 the input, and 6 and 7 the halves of the panel.
inline void multiply(const product& given) {
  const product job = given;  // A copy stays in registers.
  constexpr int tile_bytes = tile_rows * cache_line;
  const bool tall = job.rows > tile_rows;
  begin_sums<0>(job);
  begin_sums<1>(job);
  if (tall) {
    begin_sums<2>(job);
    begin_sums<3>(job);
  }
  const std::byte* ahead = job.ahead;
  for (int chunk = 0; chunk < job.columns / chunk_columns; ++chunk) {
    const std::byte* input = job.input + (chunk * 2 * tile_bytes);
    const std::byte* weights = job.weights + (chunk * 2 * tile_bytes);
    prefetch(ahead, job.ahead_lines / 2);
    stream<4>(input);
    load<6>(weights, 2 * cache_line);
    add_product<0, 4, 6>();
    prefetch(ahead, job.ahead_lines - (job.ahead_lines / 2));
    load<7>(weights + cache_line, 2 * cache_line);
    add_product<1, 4, 7>();
    if (!tall) continue;
    stream<5>(input + tile_bytes);
    add_product<2, 5, 6>();
    add_product<3, 5, 7>();
  }
  store_sums<0>(job);
  store_sums<1>(job);
  if (tall) {
    store_sums<2>(job);
    store_sums<3>(job);
  }
}

}  // namespace stagecraft::cpu_kernels::amx

#endif
