#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/element_type.hpp"
#include "stagecraft/kernels/cpu/portable.hpp"

namespace stagecraft::detail {

/// Rounds each element to the nearest. `target` may be `source`, unless its type is wider.
inline void convert(const void* source, element_type from, void* target, element_type to, std::size_t count) {
  using cpu_kernels::portable;
  const auto some = [&](std::size_t first, std::size_t lanes) {
    std::array<float, portable::lanes> held{};
    std::memcpy(held.data(), static_cast<const std::byte*>(source) + (first * size_of(from)),
                lanes * size_of(from));
    cpu_kernels::store_as(to, cpu_kernels::load_as<portable>(from, held.data()), held.data());
    std::memcpy(static_cast<std::byte*>(target) + (first * size_of(to)), held.data(), lanes * size_of(to));
  };
  const std::size_t whole = count / portable::lanes * portable::lanes;
  for (std::size_t first = 0; first < whole; first += portable::lanes) some(first, portable::lanes);
  if (whole < count) some(whole, count - whole);
}

/// `count` elements of a tensor, from the `first` on, as fp32.
inline std::vector<float> read_as_floats(const tensor_source& source, const std::string& name,
                                         std::uint64_t first, std::size_t count) {
  const element_type type = source.info(name).type;
  std::vector<float> values(count);
  std::vector<std::byte> stored(count * size_of(type));
  source.read(name, first * size_of(type), stored);
  convert(stored.data(), type, values.data(), element_type::f32, count);
  return values;
}

/// Rounds each value to the nearest of `type`, and packs the results at the front of the same memory.
inline std::span<const std::byte> narrow_in_place(std::span<float> values, element_type type) {
  convert(values.data(), element_type::f32, values.data(), type, values.size());
  return std::as_bytes(values).first(values.size() * size_of(type));
}

}  // namespace stagecraft::detail
