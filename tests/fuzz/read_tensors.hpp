#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/error.hpp"

namespace stagecraft::test {

/// Reads both ends of each tensor. A checkpoint that opened may refuse a tensor's type, but not its data.
inline void read_every_tensor(const tensor_source& source) {
  for (const std::string& name : source.names()) {
    std::optional<std::uint64_t> size;
    try {
      size = source.info(name).size_bytes();
      std::array<std::byte, 63> buffer{};
      const auto part = std::span(buffer).first(std::min<std::uint64_t>(*size, buffer.size()));
      source.read(name, 0, part);
      source.read(name, *size - part.size(), part);
    } catch (const error& problem) {
      if (size) throw std::logic_error(problem.what());
    }
  }
}

}  // namespace stagecraft::test
