#include "stagecraft/dispatch/host.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <thread>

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

TEST(HostThreads, AreTheAllowedProcessorsOrWhatAQuotaKeepsBusy) {
  const temporary_folder root;
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof(allowed), &allowed), 0);
  const int all = CPU_COUNT(&allowed);
  write_file(root / "proc/self/cgroup", "0::/a/b\n");
  write_file(root / "sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
  EXPECT_EQ(host_threads(root.path()), all);
  write_file(root / "sys/fs/cgroup/a/cpu.max", "150000 100000\n");
  EXPECT_EQ(host_threads(root.path()), std::min(all, 2));
  write_file(root / "sys/fs/cgroup/cpu.max", "20000 100000\n");
  EXPECT_EQ(host_threads(root.path()), 1);

  write_file(root / "proc/self/cgroup", "6:cpuset:/y\n5:cpu,cpuacct:/x\n");
  for (const std::string group : {"x", "y"})
    write_file(root / "sys/fs/cgroup/cpu" / group / "cpu.cfs_period_us", "100000\n");
  write_file(root / "sys/fs/cgroup/cpu/y/cpu.cfs_quota_us", "100000\n");
  write_file(root / "sys/fs/cgroup/cpu/x/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(host_threads(root.path()), all);
  write_file(root / "sys/fs/cgroup/cpu/x/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(host_threads(root.path()), 1);

  std::thread([&] {
    CPU_ZERO(&allowed);
    CPU_SET(sched_getcpu(), &allowed);
    ASSERT_EQ(sched_setaffinity(0, sizeof(allowed), &allowed), 0);
    EXPECT_EQ(host_threads(root / "nowhere"), 1);
  }).join();
}

}  // namespace stagecraft::test
