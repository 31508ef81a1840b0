#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace stagecraft::detail {

static_assert(std::endian::native == std::endian::little, "a tensor's data is read as it is stored");

/// Empty for a dtype newer than this table; such a tensor's size goes unchecked.
inline std::optional<int> dtype_bits(std::string_view dtype) {
  constexpr std::array<std::pair<std::string_view, int>, 22> table = {
      {{"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},        {"U8", 8},          {"I8", 8},
       {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"U16", 16},
       {"I16", 16},    {"F16", 16},    {"BF16", 16},   {"U32", 32},        {"I32", 32},        {"F32", 32},
       {"U64", 64},    {"I64", 64},    {"F64", 64},    {"C64", 64}}};
  for (const auto& [name, bits] : table) {
    if (name == dtype) return bits;
  }
  return {};
}

/// Where a tensor lies in its file.
struct stored_tensor {
  std::string name;
  std::string dtype;  ///< As safetensors spells it.
  std::vector<std::int64_t> shape;
  std::uint64_t begin_bytes = 0;
  std::uint64_t end_bytes = 0;
  std::vector<std::int64_t> strides = {};  ///< In elements; empty for a row-major tensor without gaps.
};

}  // namespace stagecraft::detail
