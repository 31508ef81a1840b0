#pragma once

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/buffer.hpp"
#include "stagecraft/core/host_device.hpp"

namespace stagecraft {

namespace detail {

/// The number after the word `label` in a file or, without a label, at its start.
inline std::optional<std::size_t> number_in(const std::filesystem::path& path, std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The folders of this process's control groups for a controller, and of the groups that enclose them.
inline std::vector<std::filesystem::path> control_groups(const std::filesystem::path& root,
                                                         const std::string& controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::size_t start = line.find(':') + 1;
    const std::size_t end = line.find(":/", start);
    if (end == std::string::npos) continue;
    const bool unified = start == end;
    if (!unified &&
        fmt::format(",{},", line.substr(start, end - start)).find(fmt::format(",{},", controller)) ==
            std::string::npos)
      continue;
    for (std::filesystem::path group = line.substr(end + 2);; group = group.parent_path()) {
      folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller) / group);
      if (!group.has_relative_path()) break;
    }
  }
  return folders;
}

}  // namespace detail

/// The processors that this thread may run on, or as many as its control groups' quotas of time keep busy.
inline int host_threads(const std::filesystem::path& root = "/") {
  constexpr int most_processors = 8192;
  std::array<cpu_set_t, most_processors / CPU_SETSIZE> allowed{};
  std::size_t threads = sched_getaffinity(0, sizeof(allowed), allowed.data()) == 0
                            ? CPU_COUNT_S(sizeof(allowed), allowed.data())
                            : 1;
  for (const std::filesystem::path& group : detail::control_groups(root, "cpu")) {
    std::int64_t quota = 0;  // No limit is written "max" or -1.
    std::int64_t period = 0;
    std::ifstream(group / "cpu.max") >> quota >> period;
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) threads = std::min<std::size_t>(threads, ceil_div(quota, period));
  }
  return static_cast<int>(threads);
}

/// Memory that can be used without swapping or passing a control group's limit. Linux grants more than that,
/// and kills the process when it is touched, so a failed allocation is no guide.
inline std::size_t available_host_bytes(const std::filesystem::path& root = "/") {
  const auto kib = detail::number_in(root / "proc/meminfo", "MemAvailable:");
  std::size_t available = kib ? *kib * 1024 : std::numeric_limits<std::size_t>::max();
  for (const std::filesystem::path& group : detail::control_groups(root, "memory")) {
    for (const auto& [file, label] :
         {std::pair("memory.max", "anon"), {"memory.limit_in_bytes", "total_rss"}}) {
      const auto limit = detail::number_in(group / file);
      if (!limit) continue;
      const std::size_t used = detail::number_in(group / "memory.stat", label).value_or(0);
      available = std::min(available, *limit - std::min(*limit, used));
    }
  }
  return available;
}

/// Zeros that take no memory until they are touched. The first `dense_bytes` get huge pages, which are
/// quicker to fill and to read; the rest get small ones, so that it can be touched sparsely.
inline buffer map_zeros(std::size_t bytes, std::size_t dense_bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20U;
  const std::size_t mapped = bytes + huge_page;
  void* const start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "out of memory: could not allocate {} bytes", bytes);
  void* aligned = start;
  std::size_t room = mapped;
  std::align(huge_page, bytes, aligned, room);
  // Both are hints, which a system may refuse.
  madvise(start, mapped, MADV_NOHUGEPAGE);
  madvise(aligned, dense_bytes, MADV_HUGEPAGE);
  return {aligned, [start, mapped](void* /*aligned*/) { munmap(start, mapped); }};
}

}  // namespace stagecraft
