#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <thread>

#include "stagecraft/api/hub/cache.hpp"
#include "stagecraft/api/hub/checksum.hpp"
#include "stagecraft/api/hub/repository.hpp"
#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// Counts failures in a row, and waits twice as long after each, or as long as the server asks.
class retry_budget {
 public:
  static constexpr int default_retries = 3;
  static constexpr std::uint64_t most_seconds = 300;

  explicit retry_budget(int retries = default_retries) : retries_(retries) {}

  /// Throws `problem` once the budget is spent.
  void wait_or_throw(const transient_error& problem, const observer& events) {
    const std::uint64_t seconds = problem.wait_seconds;
    if (seconds > 0 && (failures_ == retries_ || seconds > most_seconds))
      throw remote_error(fmt::format("{}; try again in {} s", problem.what(), seconds));
    if (failures_ == retries_) throw problem;
    if (seconds > 0) events.warn(fmt::format("waiting for {} s, as asked: {}", seconds, problem.what()));
    std::this_thread::sleep_for(std::chrono::seconds(seconds) +
                                std::chrono::milliseconds(250 << failures_++));
  }

 private:
  int retries_;
  int failures_ = 0;
};

/// Brings the files of one commit into the cache.
class downloader {
 public:
  /// Pins `revision` to a commit. With `has_fallback`, a server that does not answer is not asked again.
  downloader(std::string_view name, const std::string& revision, const model_cache& cache,
             const observer& events, bool has_fallback)
      : repository_(name),
        cache_(cache),
        events_(events),
        describe_retries_(has_fallback ? 0 : retry_budget::default_retries),
        commit_(revision) {
    if (is_commit_hash(revision)) return;
    const remote_file config_file = describe(revision, "config.json");
    if (!config_file.exists) {
      throw remote_error(fmt::format("the server has no config.json for it at revision '{}'", revision));
    }
    commit_ = config_file.commit;
    if (!cache_.has(commit_, config_file.name)) store(config_file);
  }

  [[nodiscard]] const std::string& commit() const { return commit_; }

  /// Returns false if the commit has no such file.
  bool obtain(const std::string& file_name) {
    if (cache_.has(commit_, file_name)) return true;
    if (cache_.is_marked_absent(commit_, file_name)) return false;
    const remote_file file = describe(commit_, file_name);
    // A 404 that names no commit may be a mirror's passing fault, so it is not remembered.
    if (file.commit.empty()) return false;
    if (file.commit != commit_) {
      throw remote_error(fmt::format("the server offers {} from commit {} when asked for {}", file_name,
                                     file.commit, commit_));
    }
    if (file.exists) {
      store(file);
    } else {
      cache_.mark_absent(commit_, file_name);
    }
    return file.exists;
  }

 private:
  using clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds report_interval{100};

  remote_file describe(const std::string& revision, const std::string& file_name) {
    for (retry_budget budget(describe_retries_);;) {
      try {
        return repository_.describe(revision, file_name);
      } catch (const transient_error& problem) {
        budget.wait_or_throw(problem, events_);
      }
    }
  }

  void store(const remote_file& file) {
    if (!file.size_bytes && !is_checksum(file.etag)) {
      throw remote_error(fmt::format("the server gives neither a size nor a checksum for {}", file.name));
    }
    const auto held = cache_.lock(file.etag, events_);
    if (cache_.has(commit_, file.name)) return;
    if (!std::filesystem::exists(cache_.blob(file.etag))) {
      partial_file partial = cache_.begin_blob(file.etag);
      complete(file, partial);
      partial.publish(cache_.blob(file.etag));
      events_.report({file.name, partial.size_bytes(), partial.size_bytes()});
    }
    cache_.link(commit_, file.name, file.etag);
  }

  /// Keeps trying for as long as the file keeps growing.
  void complete(const remote_file& file, partial_file& partial) {
    require_space(file, partial);
    std::uint64_t most_bytes = partial.size_bytes();
    for (retry_budget budget;;) {
      try {
        const bool resumed = partial.size_bytes() > 0;
        transfer(file, partial);
        if (!is_checksum(file.etag) || has_checksum(partial.path(), file.etag)) return;
        partial.clear();
        if (!resumed)
          throw remote_error(fmt::format("{} does not match its checksum {}", file.name, file.etag));
      } catch (const transient_error& problem) {
        if (partial.size_bytes() > most_bytes) budget = retry_budget();
        most_bytes = std::max(most_bytes, partial.size_bytes());
        budget.wait_or_throw(problem, events_);
        events_.warn(fmt::format("retrying {}: {}", file.name, problem.what()));
      }
    }
  }

  static void require_space(const remote_file& file, const partial_file& partial) {
    if (!file.size_bytes || *file.size_bytes <= partial.size_bytes()) return;
    const std::uint64_t needed_bytes = *file.size_bytes - partial.size_bytes();
    const auto space = std::filesystem::space(partial.path());
    // Some network file systems report no capacity at all.
    require(space.capacity == 0 || needed_bytes <= space.available,
            "{} needs {} more bytes, but the disk of {} has {} free; HF_HUB_CACHE moves the cache", file.name,
            needed_bytes, partial.path().parent_path().native(), space.available);
  }

  /// Adds what `partial` lacks. On return it has the announced size, if there is one.
  void transfer(const remote_file& file, partial_file& partial) {
    const std::uint64_t max_bytes = file.size_bytes.value_or(UINT64_MAX);
    if (partial.size_bytes() == max_bytes) return;
    if (partial.size_bytes() > max_bytes) partial.clear();

    clock::time_point next_report;
    repository_.fetch(file, partial.size_bytes(), [&](std::uint64_t offset_bytes, std::string_view bytes) {
      if (offset_bytes == 0) partial.clear();
      if (bytes.size() > max_bytes - offset_bytes) {
        partial.clear();
        throw remote_error(fmt::format("{} is longer than the {} bytes announced", file.name, max_bytes));
      }
      if (clock::now() >= next_report) {
        events_.report({file.name, offset_bytes, file.size_bytes.value_or(0)});
        next_report = clock::now() + report_interval;
      }
      partial.append(bytes);
    });
    if (file.size_bytes && partial.size_bytes() < max_bytes) {
      throw transient_error(
          fmt::format("{} ends after {} of {} bytes", file.name, partial.size_bytes(), max_bytes));
    }
  }

  hub_repository repository_;
  const model_cache& cache_;
  const observer& events_;
  int describe_retries_;
  std::string commit_;
};

}  // namespace stagecraft::detail
