#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "kernels/cpu/cpu_fixture.hpp"
#include "stagecraft/core/formats.hpp"

namespace stagecraft::test {

/// A user's format, with uneven levels that no 16-bit type holds.
template <int Bits>
struct cubic_format : format_defaults {
  static constexpr std::string_view name = Bits == 4 ? "cubic4" : "cubic8";
  static constexpr int bits = Bits;
  static constexpr float middle = ((1 << Bits) - 1) / 2.0F;
  static constexpr float largest = 1;

  static float level(unsigned code) {
    const float place = (static_cast<float>(code) - middle) / middle;
    return place * place * place;
  }
  static unsigned nearest(float level) { return std::lround((std::cbrt(level) + 1) * middle); }
};

inline constexpr std::array tested_formats{format_of<int8_format>, format_of<int4_format>,
                                           format_of<fp8_format>, format_of<cubic_format<4>>,
                                           format_of<cubic_format<8>>};

/// A weight of random codes, in memory of exactly its size, beside the values that they stand for.
class random_coded_weight {
 public:
  random_coded_weight(const cpu_kernels::runtime& host, const weight_view& shape, std::mt19937& random)
      : view(shape), memory_(cpu_kernels::runtime::describe(element_type::f32, true).coded_bytes(shape)) {
    view.data = memory_.data();
    values.resize(view.rows * view.columns);
    weight_band band{view};
    for (const int end = view.rows / band.halves(); band.first_row < end; band.first_row += band.count) {
      band.count = std::min<int>(end - band.first_row,
                                 (1 + (random() % 2)) * weight_band::row_multiple / band.halves());
      std::vector<float> room(ceil_div(band.codes().bytes(), sizeof(float)));
      const coded_rows codes = band.codes().placed_at(room.data());
      for (int own = 0; own < codes.rows; ++own)
        fill(codes.part(own, 1), &values[band.row_of(own) * view.columns], random);
      host.store(band, codes);
    }
  }
  random_coded_weight(const random_coded_weight&) = delete;
  random_coded_weight& operator=(const random_coded_weight&) = delete;

  weight_view view;
  std::vector<float> values;

 private:
  /// A row's values have a length of about 1.
  void fill(const coded_rows& row, float* meant, std::mt19937& random) const {
    const weight_coding& coding = view.coding;
    const weight_format& format = *coding.format;
    const unsigned codes = 1U << format.bits;
    std::vector<float> scales(row.groups());
    for (float& scale : scales)
      scale = std::uniform_real_distribution<float>(1, 4)(random) / format.level(codes - 1) /
              std::sqrt(1.0F * row.columns);
    std::ranges::copy(typed_values(coding.scale_type, scales).floats(), row.scales);
    for (int group = 0; group < row.groups(); ++group)
      row.zeros[group] = coding.has_zeros ? random() % codes : (format.is_integer ? codes / 2 : 0);
    for (int column = 0; column < row.columns; ++column) {
      const int group = column / row.group;
      row.codes[column] = random() % codes;
      meant[column] = (format.level(row.codes[column]) - row.zeros[group]) * row.scales[group];
    }
  }

  std::vector<std::byte> memory_;
};

inline weight_coding random_coding(const weight_format* format, std::mt19937& random) {
  constexpr std::array groups{0, 32, 64, 96, 128, 192, 256, 1024};
  constexpr std::array types{element_type::f32, element_type::bf16, element_type::f16};
  return {format, groups.at(random() % groups.size()), format->is_integer && random() % 2 == 0,
          types.at(random() % types.size()), true};
}

inline std::string describe(const weight_view& weight) {
  const weight_coding& coding = weight.coding;
  return fmt::format("{} x {} {}, groups of {}, {} scales, zeros {}", weight.rows, weight.columns,
                     coding.format->name, coding.group, name_of(coding.scale_type), coding.has_zeros);
}

}  // namespace stagecraft::test
