#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "stagecraft/core/tensor.hpp"
#include "stagecraft/kernels/common/functors.hpp"
#include "stagecraft/kernels/cpu/coded_layout.hpp"

namespace stagecraft::cpu_kernels {

// g++ drops a call to a function that only prefetches, unless it has inlined it first.

/// Requests a line for the second-level cache.
[[gnu::always_inline]] inline void prefetch(const std::byte* line) { __builtin_prefetch(line, 0, 2); }

/// Requests several, and moves `ahead` past them.
[[gnu::always_inline]] inline void prefetch(const std::byte*& ahead, int lines) {
  for (int i = 0; i < lines; ++i, ahead += cache_line) prefetch(ahead);
}

/// Takes a line away from the other cores that have read it.
[[gnu::always_inline]] inline void prefetch_for_writing(const std::byte* line) {
#ifdef __x86_64__
  asm volatile("prefetchw %0" : : "m"(*line));  // The built-in gives this only with a flag.
#else
  __builtin_prefetch(line, 1);
#endif
}

/// How early a loop over short pieces of many rows should `expect` one.
inline constexpr int rows_ahead = 4;

/// Up to one group of `packed_rows` times one panel of a `packed_matrix`. The whole group is read and
/// written, whatever `rows` is. An output's bits depend neither on `rows` nor on how its columns are shared
/// among calls.
struct product {
  const std::byte* input = nullptr;
  const std::byte* weights = nullptr;
  int rows = 0;
  int columns = 0;  ///< Whole chunks.
  float* sums = nullptr;
  int row_stride = 0;
  int half_stride = half_panel;      ///< From the sums of the panel's first half to those of its second.
  bool resume = false;               ///< Adds to `sums`.
  const std::byte* ahead = nullptr;  ///< What to prefetch meanwhile,
  int ahead_lines = 0;               ///< and how many cache lines of it for each chunk.
};

/// How a code becomes its level.
enum class level_kind : std::uint8_t { byte, nibble, e4m3, byte_table, nibble_table };

/// What a product needs besides if its weights are coded. They start a span, and `product::ahead` advances as
/// they are read.
struct coded_piece {
  const coded_matrix* matrix = nullptr;
  const std::byte* header = nullptr;  ///< Of the group that the piece starts within,
  int left = 0;                       ///< and the columns that remain of it; 0 if the piece starts a group.
  int ahead_shift = 0;                ///< How many times to halve the pace of prefetching.
  const float* levels = nullptr;      ///< For the kinds that have a table.
  std::byte* decoded = nullptr;
  coarse_rows input = {};  ///< For a product of integers.
};

using coded_routine = void (*)(const product&, const coded_piece&);

/// Products of 8-bit inputs and integer codes, which add to `product::sums`. All give the same bits.
struct integer_products {
  coded_routine bytes = nullptr;
  coded_routine nibbles = nullptr;
  int group_rows = 0;
};

/// Of a run of scores, in base 2.
struct softmax_part {
  float largest;
  float total;
};

/// The inner loops, compiled for one instruction set and one element type. All else is compiled once. Rows
/// of floats are scratch memory with room up to a multiple of 32, which a routine may overwrite.
struct routines {
  void (*multiply)(const product&) = nullptr;
  element_type weights = element_type::f32;
  element_type operand = element_type::f32;  ///< The type of a product's `packed_rows`.
  int group_rows = 0;
  int piece_columns = 0;  ///< How much of a panel a product should take when several groups share it.
  /// A thread calls these around its products.
  void (*enter)() = [] {};
  void (*leave)() = [] {};

  std::array<coded_routine, 5> decode = {};  ///< By `level_kind`. See `decoder`.
  void (*multiply_decoded)(const product&) = nullptr;
  bool decodes_and_multiplies = true;   ///< Whether `decode` sums a row as `multiply_decoded` does.
  integer_products integers = {};       ///< Null if they would be no faster.
  integer_products integer_tiles = {};  ///< For many rows, and runs of whole cache lines.
  /// Rounds whole chunks to 8 bits, as the first row of `to`.
  void (*coarsen)(const float* values, int count, const coarse_rows& to) = nullptr;

  /// Pads `to` with zeros.
  void (*widen)(const void* from, element_type type, int count, float* to) = nullptr;
  /// Writes exactly `count` elements, with `chunk_stride` bytes from each 32 to the next.
  void (*narrow)(const float* from, int count, element_type type, void* to,
                 std::size_t chunk_stride) = nullptr;
  void (*round)(float* values, int count, element_type type) = nullptr;
  /// Rounds `values` to `type`, and adds `others`.
  void (*add)(float* values, const float* others, int count, element_type type) = nullptr;
  /// Activates `values` and multiplies them by `partners`, if there are any. Both are first rounded to
  /// `type`.
  void (*activate)(float* values, const float* partners, int count, activation function,
                   element_type type) = nullptr;
  /// The arrays must be padded with zeros, and stay so. `bias` may be null. This and `rotate` round to
  /// `type`.
  void (*normalise)(float* values, int count, const float* weight, const float* bias, float epsilon,
                    bool centred, element_type type) = nullptr;
  void (*rotate)(float* values, const float* partners, const float* cosines, const float* sines, int count,
                 element_type type) = nullptr;
  /// values = values * keep + others * take
  void (*blend)(float* values, float keep, const float* others, float take, int count) = nullptr;
  /// Writes 2 ^ (scale * (score - largest score)) to a row of `packed_rows`. `count` is whole chunks.
  softmax_part (*exponentiate)(const float* scores, int count, float scale, element_type type, std::byte* to,
                               std::size_t chunk_stride) = nullptr;
  /// Of any memory. NaN if any value is.
  float (*largest)(const float* values, int count) = nullptr;
  /// Of any memory: the sum of 2 ^ (scale * (value - largest)) over the values from `least` up.
  float (*mass)(const float* values, int count, float least, float largest, float scale) = nullptr;

  /// The cache lines in one chunk of a panel.
  [[nodiscard]] int chunk_lines() const {
    return static_cast<int>(size_of(weights)) * panel_rows * chunk_columns / cache_line;
  }

  void load(const tensor& from, int row, int first, int count, float* to) const {
    widen(address(from, row, first), from.type, count, to);
  }
  void store(const float* from, int count, const tensor& to, int row, int first) const {
    narrow(from, count, to.type, address(to, row, first), size_of(to.type) * chunk_columns);
  }

  /// These prefetch what `load` and `store` will soon touch.
  [[gnu::always_inline]] static void expect_load(const tensor& values, int row, int first, int count) {
    const std::byte* start = address(values, row, first);
    prefetch(start, ceil_div(count * static_cast<int>(size_of(values.type)), cache_line));
  }
  static void expect_store(const tensor& values, int row, int first, int count) {
    const std::byte* start = address(values, row, first);
    for (std::size_t i = 0; i < count * size_of(values.type); i += cache_line)
      prefetch_for_writing(start + i);
  }

  static std::byte* address(const tensor& values, int row, int column) {
    return static_cast<std::byte*>(values.data) +
           (((static_cast<std::size_t>(row) * values.width) + column) * size_of(values.type));
  }
};

}  // namespace stagecraft::cpu_kernels
