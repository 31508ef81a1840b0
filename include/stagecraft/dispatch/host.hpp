#pragma once

#include <sched.h>
#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

namespace stagecraft {

/// The processors that this thread may run on.
inline int host_threads() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

namespace detail {

/// The number after the word `label` in a file or, without a label, at its start.
inline std::optional<std::size_t> number_in(const std::filesystem::path& path, std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace detail

/// Memory that can be used without swapping or passing a control group's limit. Linux grants more than that,
/// and kills the process when it is touched, so a failed allocation is no guide.
inline std::size_t available_host_bytes(const std::filesystem::path& root = "/") {
  const auto kib = detail::number_in(root / "proc/meminfo", "MemAvailable:");
  std::size_t available = kib ? *kib * 1024 : std::numeric_limits<std::size_t>::max();
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const std::filesystem::path top = root / (unified ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    for (std::filesystem::path group = line.substr(line.find(":/") + 2);; group = group.parent_path()) {
      if (const auto limit =
              detail::number_in(top / group / (unified ? "memory.max" : "memory.limit_in_bytes"))) {
        const std::size_t used =
            detail::number_in(top / group / "memory.stat", unified ? "anon" : "total_rss").value_or(0);
        available = std::min(available, *limit - std::min(*limit, used));
      }
      if (!group.has_relative_path()) break;
    }
  }
  return available;
}

}  // namespace stagecraft
