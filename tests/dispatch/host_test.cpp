#include "stagecraft/dispatch/host.hpp"

#include <gtest/gtest.h>

#include "support/files.hpp"

namespace stagecraft::test {

TEST(HostMemory, IsTheLeastThatTheSystemAndEachEnclosingGroupLeave) {
  const temporary_folder root;
  write_file(root / "proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 10 kB\n");
  EXPECT_EQ(available_host_bytes(root.path()), 10240);

  write_file(root / "proc/self/cgroup", "0::/a/b\n");
  write_file(root / "sys/fs/cgroup/a/b/memory.max", "max\n");
  write_file(root / "sys/fs/cgroup/a/memory.max", "9000\n");
  write_file(root / "sys/fs/cgroup/a/memory.stat", "anon 1000\nfile 5000\n");
  EXPECT_EQ(available_host_bytes(root.path()), 8000);

  write_file(root / "proc/self/cgroup", "5:cpu:/x\n4:memory:/docker/1\n");
  write_file(root / "sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  write_file(root / "sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 500\n");
  EXPECT_EQ(available_host_bytes(root.path()), 6500);
}

}  // namespace stagecraft::test
