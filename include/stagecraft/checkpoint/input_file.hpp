#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "stagecraft/checkpoint/file_descriptor.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// A regular file that several threads may read at once. It is never mapped, so a file that shrinks while
/// it is open gives an error and no SIGBUS.
class input_file {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer before it could be refused.
  explicit input_file(const std::filesystem::path& path)
      : name_(path.string()), descriptor_(::open(name_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status = {};
    if (!descriptor_.is_open() || ::fstat(descriptor_.get(), &status) != 0) {
      fail("cannot open {}: {}", name_, errno_text());
    }
    require(S_ISREG(status.st_mode), "{} is not a regular file", name_);
    size_bytes_ = static_cast<std::uint64_t>(status.st_size);
  }

  [[nodiscard]] const std::string& name() const { return name_; }

  /// The size when the file was opened.
  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }

  void read(std::uint64_t offset_bytes, std::span<std::byte> bytes) const {
    while (!bytes.empty()) {
      const auto count =
          ::pread(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset_bytes));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail("cannot read {}: {}", name_, errno_text());
      require(count > 0, "{} was cut while being read: it had {} bytes and now ends before byte {}", name_,
              size_bytes_, offset_bytes + 1);
      offset_bytes += static_cast<std::uint64_t>(count);
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    }
  }

  [[nodiscard]] std::string read_text(std::uint64_t offset_bytes, std::size_t count_bytes) const {
    std::string text(count_bytes, '\0');
    read(offset_bytes, std::as_writable_bytes(std::span(text.data(), text.size())));
    return text;
  }

 private:
  std::string name_;
  file_descriptor descriptor_;
  std::uint64_t size_bytes_ = 0;
};

/// A dangling link counts, so that opening it reports the real fault and nothing is silently passed over.
inline bool is_present(const std::filesystem::path& file) {
  struct stat status = {};
  return ::lstat(file.c_str(), &status) == 0;
}

/// A clone made without Git LFS holds a few lines of text in place of each large file.
inline void reject_git_lfs_pointer(const input_file& file) {
  constexpr std::string_view mark = "version https://git-lfs";
  require(file.read_text(0, std::min<std::uint64_t>(mark.size(), file.size_bytes())) != mark,
          "{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", file.name());
}

}  // namespace stagecraft::detail
