#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "stagecraft/kernels/cpu/routines.hpp"
#include "stagecraft/kernels/cpu/vector.hpp"

/// The one matrix kernel, which linears and attention share.
namespace stagecraft::cpu_kernels {

template <class Isa>
constexpr element_type operand_for(element_type weights) {
  return weights == element_type::bf16 && Isa::multiplies_pairs ? element_type::bf16 : element_type::f32;
}

/// The sums of `Rows` rows of input with as much of a panel as the registers hold.
template <class Isa, element_type Type, int Rows>
class register_tile {
 public:
  STAGECRAFT_INLINE static void multiply(const product& given) {
    const product job = given;  // A copy stays in registers.
    for (int first = 0; first < panel_rows; first += vectors * Isa::lanes) {
      const auto place = [&](int i) STAGECRAFT_INLINE {
        const int output = first + (i % vectors * Isa::lanes);
        return job.sums + (i / vectors * job.row_stride) + (output / half_panel * job.half_stride) +
               (output % half_panel);
      };
      register_tile tile;
      if (job.resume)
        unrolled<Rows * vectors>([&](int i) STAGECRAFT_INLINE { tile.sums_[i] = vector::load(place(i)); });
      const std::byte* input = job.input;
      const std::byte* weights = job.weights + (first * together * size_of(Type));
      // Requests are spread evenly, and may repeat: in bursts, they cost Zen 4 up to 30% of its bandwidth.
      const std::size_t ahead_step =
          first == 0 ? job.ahead_lines * (cache_line / step_lines * together / chunk_columns) : 0;
      const std::byte* ahead = ahead_step > 0 ? job.ahead : weights;
      for (int chunk = 0; chunk < job.columns; chunk += chunk_columns) {
        for (int column = 0; column < chunk_columns; column += together) {
          unrolled<step_lines>([&](int /*line*/) STAGECRAFT_INLINE {
            prefetch(ahead);
            ahead += ahead_step;
          });
          tile.add_columns(input + (column * operand_bytes), weights);
          weights += size_of(Type) * panel_rows * together;
        }
        input += operand_bytes * chunk_columns * Isa::group_rows;
      }
      unrolled<Rows * vectors>([&](int i) STAGECRAFT_INLINE { tile.sums_[i].store(place(i)); });
    }
  }

 private:
  using vector = floats<Isa>;

  static constexpr int vectors =
      std::min<int>(panel_rows / Isa::lanes, std::bit_floor<unsigned>(Isa::accumulators / Rows));
  static constexpr int together = columns_together(Type);
  static constexpr int step_lines = size_of(Type) * panel_rows * together / cache_line;
  static constexpr std::size_t operand_bytes = size_of(operand_for<Isa>(Type));
  static constexpr bool in_pairs = operand_for<Isa>(Type) == element_type::bf16;

  STAGECRAFT_INLINE register_tile() = default;

  STAGECRAFT_INLINE void add_columns(const std::byte* input, const std::byte* weights) {
    add_column<0>(input, weights);
    if constexpr (together == 2 && !in_pairs) add_column<1>(input + operand_bytes, weights);
  }

  template <int Second>
  STAGECRAFT_INLINE static vector load_weights(const std::byte* from) {
    if constexpr (Type == element_type::f16) return Isa::load_f16(from);
    if constexpr (Type == element_type::f32 || in_pairs) return vector::load(from);
    return Second == 0 ? vector::load(from).first_of_pairs() : vector::load(from).second_of_pairs();
  }

  // The compiler loads each weight and each input once.
  template <int Second>
  STAGECRAFT_INLINE void add_column(const std::byte* input, const std::byte* weights) {
    unrolled<Rows * vectors>([&](int i) STAGECRAFT_INLINE {
      const vector value = repeat_word<Isa>(input + (i / vectors * operand_bytes * chunk_columns));
      const vector column =
          load_weights<Second>(weights + (i % vectors * size_of(Type) * together * Isa::lanes));
      sums_[i] = add_product<operand_for<Isa>(Type)>(column, value, sums_[i]);
    });
  }

  registers<Isa, Rows * vectors> sums_;
};

template <class Isa, element_type Type>
void multiply(const product& job) {
  const auto run = [&]<int Rows>(std::integral_constant<int, Rows>) {
    Isa::template compiled<&register_tile<Isa, Type, Rows>::multiply, void, const product&>(job);
  };
  if (job.rows == 1) return run(std::integral_constant<int, 1>());
  if (job.rows == 2) return run(std::integral_constant<int, 2>());
  if (job.rows <= Isa::group_rows / 2) return run(std::integral_constant<int, Isa::group_rows / 2>());
  run(std::integral_constant<int, Isa::group_rows>());
}

}  // namespace stagecraft::cpu_kernels
