#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

namespace stagecraft::detail {

static_assert(std::endian::native == std::endian::little, "a tensor's data is read as it is stored");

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
