#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace stagecraft {

/// A buffer that is needed from step `first` to step `last`, both included.
struct lifetime {
  std::size_t bytes = 0;
  int first = 0;
  int last = 0;
};

struct memory_plan {
  std::vector<std::size_t> offsets;
  std::size_t bytes = 0;
};

/// Places buffers in one arena so that no two that are alive together overlap. The buffers come in order of
/// `first`, and each takes the lowest aligned gap that holds it.
inline memory_plan plan_memory(std::span<const lifetime> buffers, std::size_t alignment) {
  struct extent {
    std::size_t begin;
    std::size_t end;
    int last;
  };
  memory_plan plan;
  std::vector<extent> alive;  // By address.
  for (const lifetime& buffer : buffers) {
    std::erase_if(alive, [&](const extent& other) { return other.last < buffer.first; });
    const std::size_t bytes = (buffer.bytes + alignment - 1) / alignment * alignment;
    std::size_t offset = 0;
    auto next = alive.begin();
    for (; next != alive.end() && next->begin < offset + bytes; ++next) offset = next->end;
    alive.insert(next, {offset, offset + bytes, buffer.last});
    plan.offsets.push_back(offset);
    plan.bytes = std::max(plan.bytes, offset + bytes);
  }
  return plan;
}

}  // namespace stagecraft
