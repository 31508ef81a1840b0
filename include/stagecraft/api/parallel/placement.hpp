#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/dispatch/host.hpp"
#include "stagecraft/parallel/communicator.hpp"

/// How the ranks on one machine divide its processors and GPUs. All ranks call these together.
namespace stagecraft::detail {

/// The ranks on this machine that give the same `resource`, this one included.
[[gnu::cold]] inline std::vector<int> ranks_sharing(communicator& ranks, const std::string& resource) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::vector<packet> all = ranks.all_gather(packet_writer().put(host).put_list(resource).take());
  std::vector<int> same;
  for (int other = 0; other < ranks.size(); ++other) {
    if (all[other] == all[ranks.rank()]) same.push_back(other);
  }
  return same;
}

[[gnu::cold]] inline int threads_of_rank(communicator& ranks) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  const auto sharing = ranks_sharing(ranks, {reinterpret_cast<const char*>(&allowed), sizeof(allowed)});
  return std::max(1, host_threads() / static_cast<int>(sharing.size()));
}

struct gpu_place {
  int device = 0;
  bool is_shared = false;  ///< Some rank of the job has no GPU to itself.
};

/// Ranks take the usable GPUs from `first` on, in turn.
[[gnu::cold]] inline gpu_place gpu_of_rank(communicator& ranks, int first,
                                           const std::function<bool(int)>& is_usable) {
  const char* const listed = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string visible = listed == nullptr ? "" : listed;
  const std::vector<int> local = ranks_sharing(ranks, fmt::format("{} from {}", visible, first));
  int count = 1;
  while (count < std::ssize(local) && is_usable(first + count)) ++count;
  gpu_place own{first + (static_cast<int>(std::ranges::find(local, ranks.rank()) - local.begin()) % count)};
  const bool shares = ranks_sharing(ranks, fmt::format("{} at {}", visible, own.device)).size() > 1;
  for (packet& other : ranks.all_gather(packet_writer().put(shares).take()))
    own.is_shared = packet_reader(std::move(other)).get<bool>() || own.is_shared;
  return own;
}

}  // namespace stagecraft::detail
