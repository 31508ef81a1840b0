#pragma once

#include <cstddef>
#include <cstring>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/parallel/transport.hpp"

/// Plain values and lists of them, as the bytes that they are. All ranks run the same build.
namespace stagecraft {

class packet_writer {
 public:
  template <class T>
    requires std::is_trivially_copyable_v<T>
  packet_writer& put(const T& value) {
    return append(&value, sizeof(value));
  }

  packet_writer& put_list(const std::ranges::contiguous_range auto& values) {
    return put(std::size(values)).append(std::data(values), std::size(values) * sizeof(*std::data(values)));
  }

  packet take() { return std::move(bytes_); }

 private:
  packet_writer& append(const void* data, std::size_t count) {
    bytes_.resize(bytes_.size() + count);
    if (count > 0) std::memcpy(&bytes_[bytes_.size() - count], data, count);
    return *this;
  }

  packet bytes_;
};

class packet_reader {
 public:
  explicit packet_reader(packet bytes) : bytes_(std::move(bytes)) {}

  template <class T>
    requires std::is_trivially_copyable_v<T>
  T get() {
    T value{};
    std::memcpy(&value, take(1, sizeof(T)), sizeof(T));
    return value;
  }

  template <class List>
  List get_list() {
    using element = typename List::value_type;
    const auto count = get<std::size_t>();
    const std::byte* const first = take(count, sizeof(element));
    List values(count, element{});
    if (count > 0) std::memcpy(values.data(), first, count * sizeof(element));
    return values;
  }

 private:
  const std::byte* take(std::size_t count, std::size_t each) {
    require(count <= (bytes_.size() - next_) / each,
            "a message from another rank is too short; do all ranks run the same build?");
    return bytes_.data() + std::exchange(next_, next_ + (count * each));
  }

  packet bytes_;
  std::size_t next_ = 0;
};

}  // namespace stagecraft
