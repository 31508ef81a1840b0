#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>

#include "stagecraft/checkpoint/input_file.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

struct file_range {
  std::uint64_t begin_bytes = 0;
  std::uint64_t size_bytes = 0;
};

/// Finds where a zip archive's members lie, so that they can be read in place and from several threads.
/// libzip does not tell, and Debian 12's minizip fails past 4 GiB. The offsets are those of PKWARE's
/// APPNOTE.TXT.
class zip_directory {
 public:
  static constexpr std::size_t max_bytes = std::size_t{1} << 24U;

  /// By name, below the top folder. A compressed member is an error.
  [[gnu::cold]] static std::map<std::string, file_range> read(const input_file& file) {
    const zip_directory archive(file);
    const file_range place = archive.find_directory();
    require(place.size_bytes <= max_bytes, "{} has a zip directory of {} bytes; the limit is {}", file.name(),
            place.size_bytes, max_bytes);
    const std::string directory = archive.record(place, "PK\1\2");
    std::map<std::string, file_range> members;
    for (std::string_view rest = directory; !rest.empty();) {
      const std::string_view entry = archive.take(rest, 46);
      archive.check(entry.starts_with("PK\1\2"));
      const std::string_view name = archive.take(rest, field(entry, 28, 2));
      const std::string_view extras = archive.take(rest, field(entry, 30, 2));
      archive.take(rest, field(entry, 32, 2));  // A comment.
      require(field(entry, 10, 2) == 0 && (field(entry, 8, 2) & 1U) == 0,
              "{}: {} is compressed or encrypted, which torch.save never does", file.name(), name);
      members[std::string(name.substr(name.find('/') + 1))] = archive.locate(entry, extras);
    }
    return members;
  }

 private:
  explicit zip_directory(const input_file& file) : file_(&file) {}

  static std::uint64_t field(std::string_view bytes, std::size_t offset, std::size_t size) {
    std::uint64_t number = 0;
    std::memcpy(&number, &bytes[offset], size);
    return number;
  }

  void check(bool condition) const {
    require(condition, "{} is cut short, or its zip directory is damaged", file_->name());
  }

  void check_inside(file_range range) const {
    check(range.begin_bytes <= file_->size_bytes() &&
          range.size_bytes <= file_->size_bytes() - range.begin_bytes);
  }

  std::string_view take(std::string_view& rest, std::size_t size) const {
    check(size <= rest.size());
    const std::string_view front = rest.substr(0, size);
    rest.remove_prefix(size);
    return front;
  }

  [[gnu::cold]] [[nodiscard]] std::string record(file_range range, std::string_view signature) const {
    check_inside(range);
    std::string bytes = file_->read_text(range.begin_bytes, range.size_bytes);
    check(bytes.starts_with(signature));
    return bytes;
  }

  /// The archive ends with a record of 22 bytes and a comment. The 20 bytes before may point to a zip64
  /// record.
  [[gnu::cold]] [[nodiscard]] file_range find_directory() const {
    const std::uint64_t size = std::min<std::uint64_t>(file_->size_bytes(), 20 + 22 + 0xFFFF);
    const std::string tail = file_->read_text(file_->size_bytes() - size, size);
    const std::size_t at = size < 22 ? std::string::npos : tail.rfind("PK\5\6", size - 22);
    check(at != std::string::npos);
    if (at < 20 || tail.compare(at - 20, 4, "PK\6\7") != 0)
      return {field(tail, at + 16, 4), field(tail, at + 12, 4)};
    const std::string wide = record({field(tail, at - 12, 8), 56}, "PK\6\6");
    return {field(wide, 48, 8), field(wide, 40, 8)};
  }

  [[gnu::cold]] [[nodiscard]] file_range locate(std::string_view entry, std::string_view extras) const {
    std::string_view wide;
    while (extras.size() >= 4) {
      const std::string_view header = take(extras, 4);
      const std::string_view body = take(extras, field(header, 2, 2));
      if (field(header, 0, 2) == 1) wide = body;
    }
    // Each of these three that is all ones is in the zip64 extra instead, in this order.
    const auto widened = [&](std::size_t offset) {
      return field(entry, offset, 4) == UINT32_MAX ? field(take(wide, 8), 0, 8) : field(entry, offset, 4);
    };
    const std::uint64_t size = widened(24);
    check(widened(20) == size);
    const std::uint64_t start = widened(42);
    const std::string local = record({start, 30}, "PK\3\4");
    const file_range data{start + 30 + field(local, 26, 2) + field(local, 28, 2), size};
    check_inside(data);
    return data;
  }

  const input_file* file_;
};

}  // namespace stagecraft::detail
