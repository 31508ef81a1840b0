#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string_view>
#include <utility>

#include "stagecraft/checkpoint/file_descriptor.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// A file that grows under a temporary name and takes its real one only when it is whole and on the disk.
/// It continues whatever an earlier process left under that name, so the caller must hold a lock on it.
class partial_file {
 public:
  explicit partial_file(std::filesystem::path path)
      : path_(std::move(path)),
        descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
    check(descriptor_.is_open());
    size_bytes_ = std::filesystem::file_size(path_);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }

  void clear() {
    check(::ftruncate(descriptor_.get(), 0) == 0);
    size_bytes_ = 0;
  }

  void append(std::string_view bytes) {
    while (!bytes.empty()) {
      const auto count = ::write(descriptor_.get(), bytes.data(), bytes.size());
      if (count < 0 && errno == EINTR) continue;
      check(count >= 0);
      size_bytes_ += static_cast<std::uint64_t>(count);
      bytes.remove_prefix(static_cast<std::size_t>(count));
    }
  }

  void publish(const std::filesystem::path& destination) const {
    // Some file systems report a full disk only here.
    check(::fsync(descriptor_.get()) == 0);
    std::filesystem::rename(path_, destination);
  }

 private:
  void check(bool succeeded) const {
    if (!succeeded) fail("cannot write {}: {}", path_.native(), errno_text());
  }

  std::filesystem::path path_;
  file_descriptor descriptor_;
  std::uint64_t size_bytes_ = 0;
};

}  // namespace stagecraft::detail
