#pragma once

#include <algorithm>
#include <cstddef>

#include "stagecraft/kernels/cpu/routines.hpp"

namespace stagecraft::cpu_kernels {

/// Prefetches a rectangle of a tensor, a share at a time. Activations come from other cores' caches, which on
/// a large processor give one thread only a few GB/s; between products that costs nothing.
class lookahead {
 public:
  lookahead() = default;
  lookahead(const tensor& values, int first_row, int rows, int first, int count, int shares, bool for_writing)
      : row_(routines::address(values, first_row, first)),
        stride_(size_of(values.type) * values.width),
        row_lines_(ceil_div(count * static_cast<int>(size_of(values.type)), cache_line)),
        left_(rows * row_lines_),
        share_(ceil_div(left_, shares)),
        for_writing_(for_writing) {}

  void advance() {
    for (const int end = std::max(0, left_ - share_); left_ > end; --left_) {
      if (for_writing_) {
        prefetch_for_writing(row_ + (line_ * cache_line));
      } else {
        prefetch(row_ + (line_ * cache_line));
      }
      if (++line_ < row_lines_) continue;
      line_ = 0;
      row_ += stride_;
    }
  }

 private:
  const std::byte* row_ = nullptr;
  std::size_t stride_ = 0;
  int row_lines_ = 0;
  int left_ = 0;
  int share_ = 0;
  bool for_writing_ = false;
  int line_ = 0;
};

}  // namespace stagecraft::cpu_kernels
