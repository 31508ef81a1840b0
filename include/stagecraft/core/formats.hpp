#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>

#include "stagecraft/core/weight_coding.hpp"

/// The formats that a matrix can be held in. A quantised one is a type with
///   name, bits       4 or 8
///   largest          the level that a group's largest magnitude is scaled to
///   level(code)      for the host and the device, as is
///   nearest(level)   the code
/// and it may derive from `format_defaults` for the rest.
namespace stagecraft {

namespace detail {

template <class To, class From>
STAGECRAFT_HOST_DEVICE To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof(result));
  return result;
}

/// `condition ? a : b`, in a form that compilers vectorise.
STAGECRAFT_HOST_DEVICE inline std::uint32_t either(bool condition, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = condition ? ~0U : 0;
  return (a & mask) | (b & ~mask);
}

/// Rounds to the nearest whole number from 0 to `most`, with ties to even. NaN gives 0.
STAGECRAFT_HOST_DEVICE inline unsigned round_within(float value, float most) {
  const std::uint32_t rounded = same_bits<std::uint32_t>(value + 0x1p23F) & 0xffffU;
  return either(value > 0, either(value < most, rounded, static_cast<unsigned>(most)), 0);
}

}  // namespace detail

struct format_defaults {
  static constexpr bool is_integer = false;
  static constexpr bool has_zeros = false;  ///< Only integers can be shifted to fit a group.
  static constexpr int group = 64;          ///< The columns that share a scale, or 0 for a row.
};

template <int Bits>
struct integer_format : format_defaults {
  static constexpr int bits = Bits;
  static constexpr bool is_integer = true;
  static constexpr float largest = (1 << (Bits - 1)) - 1;

  STAGECRAFT_HOST_DEVICE static float level(unsigned code) { return static_cast<float>(code); }
  STAGECRAFT_HOST_DEVICE static unsigned nearest(float level) {
    return detail::round_within(level, (1 << Bits) - 1);
  }
};

struct int8_format : integer_format<8> {
  static constexpr std::string_view name = "int8";
  static constexpr int group = 128;
};

struct int4_format : integer_format<4> {
  static constexpr std::string_view name = "int4";
  static constexpr bool has_zeros = true;
};

/// E4M3: a sign, four bits of exponent and three of mantissa. Its two NaNs are read as 480 and never written.
struct fp8_format : format_defaults {
  static constexpr std::string_view name = "fp8";
  static constexpr int bits = 8;
  static constexpr int group = 0;
  static constexpr float largest = 448;

  STAGECRAFT_HOST_DEVICE static float level(unsigned code) {
    const unsigned size = code & 0x7fU;
    const float value = size < 8 ? static_cast<float>(size) * 0x1p-9F
                                 : detail::same_bits<float>((size + (120U << 3U)) << 20U);
    return code > 0x7fU ? -value : value;
  }

  STAGECRAFT_HOST_DEVICE static unsigned nearest(float level) {
    const std::uint32_t word = detail::same_bits<std::uint32_t>(level) & 0x7fffffffU;
    const auto size = detail::same_bits<float>(word);
    const unsigned normal = ((word + 0x7ffffU + ((word >> 20U) & 1U)) >> 20U) - (120U << 3U);
    return detail::either(level < 0, 0x80U, 0) |
           detail::either(size >= 0x1p-6F, detail::either(size < largest, normal, 0x7eU),
                          detail::round_within(size * 0x1p9F, 8));
  }
};

/// bf16 values, every bit of them, of which a product reads about 12 bits each. Only the GPU has it.
struct packed_format {
  static constexpr std::string_view name = "packed";
  static constexpr int bits = 12;
};

/// The scale and the zero of one group of values.
template <class Format>
struct group_fit {
  float scale;
  unsigned zero;

  /// `low` is at most 0, and `high` at least 0. The scale is rounded up to bf16.
  STAGECRAFT_HOST_DEVICE group_fit(float low, float high) {
    constexpr float steps = (1 << Format::bits) - 1;
    const float exact =
        Format::has_zeros ? (high - low) / steps : (high > -low ? high : -low) / Format::largest;
    scale = detail::same_bits<float>((detail::same_bits<std::uint32_t>(exact) + 0xffffU) & 0x7fff0000U);
    zero = Format::has_zeros ? Format::nearest(-low / scale)
                             : (Format::is_integer ? 1U << (Format::bits - 1) : 0);
  }

  [[nodiscard]] STAGECRAFT_HOST_DEVICE std::uint8_t code_of(float value) const {
    return Format::nearest((value / (scale > 0 ? scale : 1)) + static_cast<float>(zero));
  }
};

namespace detail {

/// The loops of `quantize_rows` take this many values at a time, so that they are vectorised.
inline constexpr int quantized_together = 16;

template <class Format>
group_fit<Format> fit_to(const float* values, int count) {
  constexpr int lanes = quantized_together;
  std::array<float, lanes> low{};
  std::array<float, lanes> high{};
  const auto take = [&](int lane, float value) {
    low[lane] = value < low[lane] ? value : low[lane];
    high[lane] = value > high[lane] ? value : high[lane];
  };
  int i = 0;
  for (; i + lanes <= count; i += lanes) {
    for (int lane = 0; lane < lanes; ++lane) take(lane, values[i + lane]);
  }
  for (; i < count; ++i) take(0, values[i]);
  return {*std::ranges::min_element(low), *std::ranges::max_element(high)};
}

template <class Format>
void encode(group_fit<Format> fit, const float* values, int count, std::uint8_t* codes) {
  int i = 0;
  for (; i + quantized_together <= count; i += quantized_together) {
    std::array<std::uint8_t, quantized_together> some;
    for (int lane = 0; lane < quantized_together; ++lane) some[lane] = fit.code_of(values[i + lane]);
    std::memcpy(codes + i, some.data(), some.size());
  }
  for (; i < count; ++i) codes[i] = fit.code_of(values[i]);
}

}  // namespace detail

template <class Format>
void quantize_rows(const float* values, const coded_rows& to) {
  std::uint8_t* codes = to.codes;
  for (int index = 0; index < to.rows * to.groups(); ++index) {
    const int count = std::min(to.group, to.columns - (index % to.groups() * to.group));
    const group_fit<Format> fit = detail::fit_to<Format>(values, count);
    to.scales[index] = fit.scale;
    to.zeros[index] = fit.zero;
    detail::encode(fit, values, count, codes);
    values += count;
    codes += count;
  }
}

namespace detail {

template <class Format>
constexpr weight_format describe_format() {
  if constexpr (Format::bits == packed_format::bits) {
    return {Format::name, Format::bits};
  } else {
    static_assert(Format::bits == 4 || Format::bits == 8, "stagecraft: a format has 4 or 8 bits");
    static_assert(Format::group % weight_coding::group_multiple == 0,
                  "stagecraft: a format's group is 0 or a multiple of 32");
    return {Format::name,  Format::bits,   Format::is_integer,    Format::has_zeros,
            Format::group, &Format::level, &quantize_rows<Format>};
  }
}

template <class Format>
inline constexpr weight_format described_format = describe_format<Format>();

}  // namespace detail

template <class Format>
inline constexpr const weight_format* format_of = &detail::described_format<Format>;

template <class... Formats>
struct format_list {
  static constexpr std::array<const weight_format*, sizeof...(Formats)> all{format_of<Formats>...};

  template <class Format>
  static constexpr bool has = (std::is_same_v<Format, Formats> || ...);

  template <class... More>
  using with = format_list<Formats..., More...>;
};

}  // namespace stagecraft
