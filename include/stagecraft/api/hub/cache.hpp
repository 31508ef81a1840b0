#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

#include "stagecraft/api/hub/names.hpp"
#include "stagecraft/api/hub/partial_file.hpp"
#include "stagecraft/checkpoint/file_descriptor.hpp"
#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// One model's part of the cache that huggingface_hub also uses:
///
///     models--OWNER--NAME/blobs/ETAG               the contents of a file
///     models--OWNER--NAME/snapshots/COMMIT/FILE    a link to a blob
///     models--OWNER--NAME/.no_exist/COMMIT/FILE    an empty file: that commit has no such file
///     models--OWNER--NAME/refs/REVISION            the commit that a branch or tag last named
///     .locks/models--OWNER--NAME/ETAG.lock         held while the blob or a link to it is made
///     CACHEDIR.TAG                                 tells backup tools to skip it all
///
/// The caller has checked every name that it passes.
class model_cache {
 public:
  model_cache(const std::filesystem::path& root, std::string name) {
    if (const auto slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
    folder_ = root / ("models--" + name);
    locks_ = root / ".locks" / folder_.filename();
  }

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  [[nodiscard]] std::filesystem::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }

  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const {
    return folder_ / "snapshots" / commit;
  }

  [[nodiscard]] bool has(const std::string& commit, const std::string& file_name) const {
    return std::filesystem::exists(snapshot(commit) / file_name);
  }

  [[nodiscard]] bool is_marked_absent(const std::string& commit, const std::string& file_name) const {
    return std::filesystem::exists(absence_mark(commit, file_name));
  }

  /// The mark only saves a request, so failing to write it is no error.
  void mark_absent(const std::string& commit, const std::string& file_name) const {
    const auto mark = absence_mark(commit, file_name);
    std::error_code ignored;
    std::filesystem::create_directories(mark.parent_path(), ignored);
    const std::ofstream created(mark);
  }

  [[nodiscard]] std::optional<std::string> commit_of(const std::string& revision) const {
    std::string commit = revision;
    if (!is_commit_hash(commit)) std::ifstream(folder_ / "refs" / revision) >> commit;
    if (!is_commit_hash(commit)) return {};
    return commit;
  }

  void set_commit(const std::string& revision, const std::string& commit) const {
    if (commit_of(revision) == commit) return;
    // No ETag starts with a dot.
    const auto held = lock(".ref", {});
    const auto ref = folder_ / "refs" / revision;
    std::filesystem::create_directories(ref.parent_path());
    partial_file file = begin_blob(".ref");
    file.clear();
    file.append(commit);
    file.publish(ref);
  }

  /// Waits for the blob's lock, which lasts as long as the result or the process.
  [[nodiscard]] file_descriptor lock(const std::string& etag, const observer& events) const {
    std::filesystem::create_directories(locks_);
    const auto path = locks_ / (etag + ".lock");
    while (true) {
      file_descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0664));
      if (!file.is_open()) fail("cannot create {}: {}", path.native(), errno_text());
      if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
        if (errno == EWOULDBLOCK) events.warn("waiting for another download, which holds " + path.string());
        while (::flock(file.get(), LOCK_EX) != 0) {
          if (errno != EINTR) fail("cannot lock {}: {}", path.native(), errno_text());
        }
      }
      // A holder may delete the file as it lets go, and a lock on a deleted file keeps nobody out.
      struct stat status = {};
      if (::fstat(file.get(), &status) != 0 || status.st_nlink > 0) return file;
    }
  }

  /// Needs the blob's lock.
  [[nodiscard]] partial_file begin_blob(const std::string& etag) const {
    std::filesystem::create_directories(folder_ / "blobs");
    std::filesystem::create_directories(folder_ / "snapshots");
    if (const auto tag = folder_.parent_path() / "CACHEDIR.TAG"; !std::filesystem::exists(tag))
      std::ofstream(tag) << "Signature: 8a477f597d28d172789f06886806bc55\n";
    return partial_file(blob(etag + ".incomplete"));
  }

  /// Needs the blob's lock. On a file system without links, the blob itself moves into the snapshot.
  void link(const std::string& commit, const std::string& file_name, const std::string& etag) const {
    if (has(commit, file_name)) return;
    const auto path = (snapshot(commit) / file_name).lexically_normal();
    std::filesystem::create_directories(path.parent_path());
    std::filesystem::remove(path);  // A link whose blob was deleted.
    std::error_code problem;
    std::filesystem::create_symlink(blob(etag).lexically_normal().lexically_relative(path.parent_path()),
                                    path, problem);
    if (problem) std::filesystem::rename(blob(etag), path);
  }

 private:
  [[nodiscard]] std::filesystem::path absence_mark(const std::string& commit,
                                                   const std::string& file_name) const {
    return folder_ / ".no_exist" / commit / file_name;
  }

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace stagecraft::detail
