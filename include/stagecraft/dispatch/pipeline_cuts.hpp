#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/dispatch/plan.hpp"
#include "stagecraft/graph/memory_plan.hpp"

namespace stagecraft::detail {

/// The two ends of a rank's pipeline stage. Each rank lowers the whole list, so it knows which keys are alive
/// at a cut; those are what is sent.
class pipeline_cuts {
 public:
  /// The launch that follows a layer, as group `now`.
  [[gnu::cold]] bound_kernel after_layer(exchange& peers, int now, bool enters, bool leaves) {
    auto moved = std::make_shared<std::vector<transfer>>();
    if (enters) entry_ = {now, transfer::kind::receive, moved};
    if (leaves) exit_ = {now, transfer::kind::send, moved};
    return [&peers, moved](const any_step& on) {
      peers.note_progress();
      for (const transfer& one : *moved) {
        if (on.batch->rows_of(one.values) == 0) continue;
        peers.start(one, on);
        peers.finish(one, on);
      }
    };
  }

  /// Once every lifetime is known, fills those launches and takes the other stages' buffers out of the arena.
  [[gnu::cold]] void settle(std::span<const stored_key> keys, std::vector<lifetime>& buffers) const {
    for (const cut* end : {&entry_, &exit_}) {
      for (const stored_key& key : keys) {
        if (!end->moved || key.group > end->now || buffers[key.values.buffer].last < end->now) continue;
        const auto is_same = [&](const transfer& known) { return known.values.buffer == key.values.buffer; };
        if (std::ranges::none_of(*end->moved, is_same)) end->moved->push_back({end->what, key.values});
      }
    }
    for (lifetime& one : buffers) {
      if (one.last < entry_.now || one.first > exit_.now) one.bytes = 0;
    }
  }

 private:
  struct cut {
    int now;
    transfer::kind what = {};
    std::shared_ptr<std::vector<transfer>> moved = {};
  };

  cut entry_{-1};
  cut exit_{std::numeric_limits<int>::max()};
};

}  // namespace stagecraft::detail
