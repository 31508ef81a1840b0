#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/parallel/communicator.hpp"
#include "stagecraft/parallel/rank_grid.hpp"

namespace stagecraft {

/// How a model is spread over ranks. See docs/parallel.md.
struct parallel_options {
  std::shared_ptr<transport> ranks = {};  ///< There must be `tensor` times `pipeline` of them.
  int tensor = 1;
  int pipeline = 1;
  bool spread_experts = false;  ///< Each tensor rank holds whole experts, and not a slice of each.
  bool overlap = false;         ///< Half of a batch computes while the other half's transfer is under way.
  /// Such as `nccl_exchange::make`. Without one, or where ranks share a GPU, tensors go through the host.
  /// It may only queue work on `device_link::stream`, since graphs replay it. With `overlap`, that is a
  /// second stream.
  std::function<std::shared_ptr<exchange>(communicator&, const rank_grid&, int device)> gpu_exchange = {};
  /// The job fails if a rank is silent, or takes over one layer, for longer than this.
  std::chrono::milliseconds patience = std::chrono::seconds(20);
  /// Called on another thread if the job fails once it has loaded, even while the model is idle.
  std::function<void(const std::string&)> on_failure = {};
};

}  // namespace stagecraft
