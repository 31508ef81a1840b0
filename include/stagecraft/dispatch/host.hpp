#pragma once

#include <sched.h>
#include <algorithm>
#include <cstddef>
#include <fstream>
#include <limits>
#include <string>

namespace stagecraft {

/// The processors that this thread may run on.
inline int host_threads() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof(allowed), &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

/// Memory that can be used without swapping or passing a container's limit. Linux grants more than that, and
/// kills the process when it is touched, so a failed allocation is no guide.
inline std::size_t available_host_bytes() {
  std::size_t available = std::numeric_limits<std::size_t>::max();
  std::ifstream summary("/proc/meminfo");
  for (std::string word; summary >> word;) {
    if (std::size_t kib = 0; word == "MemAvailable:" && summary >> kib) available = kib * 1024;
  }
  if (std::size_t limit = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> limit)
    available = std::min(available, limit);
  return available;
}

}  // namespace stagecraft
