#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace stagecraft::detail::tokenizing {

/// Many short strings in one buffer of under 4 GiB, where neighbours are adjacent.
class string_list {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    ends_.push_back(static_cast<std::uint32_t>(bytes_.size()));
  }

  std::size_t size() const { return ends_.size(); }

  std::string_view operator[](std::size_t index) const { return joined(index, index); }

  /// Strings `first` to `last`, inclusive, as one.
  std::string_view joined(std::size_t first, std::size_t last) const {
    const std::size_t begin = first == 0 ? 0 : ends_[first - 1];
    return std::string_view(bytes_).substr(begin, ends_[last] - begin);
  }

 private:
  std::string bytes_;
  std::vector<std::uint32_t> ends_;
};

}  // namespace stagecraft::detail::tokenizing
