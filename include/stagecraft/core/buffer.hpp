#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "stagecraft/core/require.hpp"

namespace stagecraft {

/// Gives out a back end's memory, aligned to 256 bytes. `allocate` throws or returns null if it cannot.
struct allocator {
  std::function<void*(std::size_t bytes)> allocate = {};
  std::function<void(void*)> release = {};
};

using buffer = std::unique_ptr<void, std::function<void(void*)>>;

inline buffer allocate(const allocator& source, std::size_t bytes) {
  require(source.allocate && source.release, "an allocator needs both allocate and release");
  buffer memory(source.allocate(bytes), source.release);
  require(memory != nullptr, "out of memory: could not allocate {} bytes", bytes);
  return memory;
}

}  // namespace stagecraft
