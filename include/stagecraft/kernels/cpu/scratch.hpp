#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

#include "stagecraft/kernels/cpu/layout.hpp"

namespace stagecraft::cpu_kernels {

/// Memory that kernels reuse. It grows to the most that was asked for, so steady steps allocate nothing.
class scratch {
 public:
  /// None of it is touched until it is used.
  explicit scratch(std::size_t bytes) { reserve(bytes); }

  /// Loses what it held if it grows.
  std::byte* reserve(std::size_t bytes) {
    if (bytes > size_) {
      const std::size_t lines = ceil_div<std::size_t>(std::max(bytes, 2 * size_), cache_line);
      lines_ = std::make_unique_for_overwrite<line[]>(lines);
      size_ = lines * cache_line;
    }
    return reinterpret_cast<std::byte*>(lines_.get());
  }

 private:
  struct alignas(cache_line) line {
    std::byte bytes[cache_line];
  };

  std::unique_ptr<line[]> lines_;
  std::size_t size_ = 0;
};

/// Cuts arrays from scratch memory, each with the room that `routines` needs. With no memory it measures.
class carver {
 public:
  explicit carver(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T = float>
  T* take(std::size_t count) {
    T* array = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + used_);
    used_ += round_up(count * sizeof(T), chunk_columns * sizeof(float));
    return array;
  }

  [[nodiscard]] std::size_t used() const { return used_; }

 private:
  std::byte* memory_;
  std::size_t used_ = 0;
};

}  // namespace stagecraft::cpu_kernels
