#pragma once

#ifdef __x86_64__

#include <cstddef>
#include <cstdint>

#include "stagecraft/kernels/cpu/amx.hpp"
#include "stagecraft/kernels/cpu/integer_product.hpp"
#include "stagecraft/kernels/cpu/x86.hpp"

namespace stagecraft::cpu_kernels::amx {

/// The instructions that `integer_tiles` needs. Tests put a model in their place.
struct instructions {
  template <int Tile>
  static void zero() {
    amx::zero<Tile>();
  }
  template <int Tile>
  static void load(const void* from, std::int64_t stride) {
    amx::load<Tile>(from, stride);
  }
  template <int Tile>
  static void store(void* to, std::int64_t stride) {
    amx::store<Tile>(to, stride);
  }
  /// Of signed inputs and unsigned codes.
  template <int Sums, int Input, int Codes>
  static void add_product() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Input), "i"(Codes));
  }
};

/// As `integer_tile`, for runs of whole cache lines, with the tiles used as in `multiply`. Vectors scale one
/// run's sums while the tiles make the next's.
template <int Bits, class Tiles = instructions>
class integer_tiles {
 public:
  STAGECRAFT_INLINE static void multiply(const product& given, const coded_piece& piece) {
    const product job = given;
    const coarse_rows input = piece.input;
    const bool tall = job.rows > tile_rows;
    finished_run last;
    run::each(job, piece, [&](const run& part) STAGECRAFT_INLINE {
      alignas(cache_line) std::byte room[span_columns * panel_rows];
      const std::byte* codes = whole_bytes(part, room);
      Tiles::template zero<0>();
      Tiles::template zero<1>();
      Tiles::template zero<2>();
      Tiles::template zero<3>();
      for (int column = 0; column < part.columns; column += cache_line, codes += cache_line * panel_rows)
        add_line(input.at(part.column + column), codes, tall);
      if (part.index > 0) last.add_to(job);
      last.take(part, input.runs + (part.index * input.group_rows), tall);
    });
    last.add_to(job);
  }

 private:
  using vector = floats<avx512>;
  using run = coded_run<avx512>;

  class finished_run {
   public:
    STAGECRAFT_INLINE void take(const run& part, const input_run* inputs, bool tall) {
      scales_ = part.scales;
      zeros_ = part.zeros;
      inputs_ = inputs;
      Tiles::template store<0>(totals_[0][0], sizeof(totals_[0]));
      Tiles::template store<1>(totals_[0][1], sizeof(totals_[0]));
      if (!tall) return;
      Tiles::template store<2>(totals_[tile_rows][0], sizeof(totals_[0]));
      Tiles::template store<3>(totals_[tile_rows][1], sizeof(totals_[0]));
    }

    STAGECRAFT_INLINE void add_to(const product& job) const {
      for (int row = 0; row < job.rows; ++row) {
        unrolled<2>([&](int half) STAGECRAFT_INLINE {
          const auto all = avx512::raw_bits(vector::load(totals_[row][half]).lanes) +
                           avx512::raw_bits(zeros_share(zeros_[half], inputs_[row]).lanes);
          add_run(vector(vector::raw(all)), scales_[half], inputs_[row],
                  job.sums + (row * job.row_stride) + (half * job.half_stride));
        });
      }
    }

   private:
    registers<avx512, 2> scales_;
    registers<avx512, 2> zeros_;
    alignas(cache_line) std::int32_t totals_[group_rows][2][half_panel];
    const input_run* inputs_ = nullptr;
  };

  /// A run's codes as they would lie with 8 bits each.
  STAGECRAFT_INLINE static const std::byte* whole_bytes(const run& part, std::byte* room) {
    const std::byte* words = part.codes;
    for (int column = 0; column < part.columns; column += 32 / Bits, words += panel_word_bytes) {
      part.prefetch_after_words(words);
      for (int half = 0; Bits == 4 && half < panel_word_bytes; half += cache_line) {
        const vector codes = vector::load(words + half);
        codes.low_nibbles().store(room + (column * panel_rows) + half);
        codes.high_nibbles().store(room + (column * panel_rows) + panel_word_bytes + half);
      }
    }
    return Bits == 8 ? part.codes : room;
  }

  STAGECRAFT_INLINE static void add_line(const std::byte* input, const std::byte* codes, bool tall) {
    Tiles::template load<4>(input, span_columns);
    Tiles::template load<6>(codes, panel_word_bytes);
    Tiles::template add_product<0, 4, 6>();
    Tiles::template load<7>(codes + cache_line, panel_word_bytes);
    Tiles::template add_product<1, 4, 7>();
    if (!tall) return;
    Tiles::template load<5>(input + (tile_rows * span_columns), span_columns);
    Tiles::template add_product<2, 5, 6>();
    Tiles::template add_product<3, 5, 7>();
  }
};

template <class Tiles = instructions>
integer_products integer_products_on() {
  return {&avx512::compiled<&integer_tiles<8, Tiles>::multiply>,
          &avx512::compiled<&integer_tiles<4, Tiles>::multiply>, group_rows};
}

}  // namespace stagecraft::cpu_kernels::amx

#endif
