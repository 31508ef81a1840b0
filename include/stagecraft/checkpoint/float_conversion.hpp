#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/eigen.hpp"
#include "stagecraft/core/element_type.hpp"

namespace stagecraft::detail {

/// `count` elements of a tensor, from the `first` on, as fp32.
inline std::vector<float> read_as_floats(const tensor_source& source, const std::string& name,
                                         std::uint64_t first, std::size_t count) {
  const element_type type = source.info(name).type;
  std::vector<float> values(count);
  std::vector<std::uint16_t> bits(type == element_type::f32 ? 0 : count);
  source.read(
      name, first * size_of(type),
      bits.empty() ? std::as_writable_bytes(std::span(values)) : std::as_writable_bytes(std::span(bits)));
  for (std::size_t i = 0; i < bits.size(); ++i) {
    values[i] = type == element_type::bf16
                    ? static_cast<float>(Eigen::numext::bit_cast<Eigen::bfloat16>(bits[i]))
                    : static_cast<float>(Eigen::numext::bit_cast<Eigen::half>(bits[i]));
  }
  return values;
}

/// Rounds each value to the nearest of `type`, and packs the results at the front of the same memory.
inline std::span<const std::byte> narrow_in_place(std::span<float> values, element_type type) {
  const std::span<std::byte> bytes = std::as_writable_bytes(values);
  for (std::size_t i = 0; i < values.size() && type != element_type::f32; ++i) {
    const auto bits = type == element_type::bf16
                          ? Eigen::numext::bit_cast<std::uint16_t>(Eigen::bfloat16(values[i]))
                          : Eigen::numext::bit_cast<std::uint16_t>(Eigen::half(values[i]));
    std::memcpy(&bytes[i * sizeof bits], &bits, sizeof bits);
  }
  return bytes.first(values.size() * size_of(type));
}

}  // namespace stagecraft::detail
