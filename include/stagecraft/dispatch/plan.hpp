#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/core/profiler.hpp"
#include "stagecraft/core/tensor.hpp"

namespace stagecraft {

/// Operations that were lowered together, and the kernels that they became.
struct lowered_group {
  std::string name;  ///< The operations' debug names, joined by "+".
  std::vector<std::string_view> kernels;

  friend bool operator==(const lowered_group&, const lowered_group&) = default;
};

using lowered_stage = std::vector<lowered_group>;

/// A key whose tensor a plan stores.
struct stored_key {
  std::string_view name;
  std::string_view op;  ///< Its writer.
  int layer = -1;       ///< Counts the rounds of the outermost repeats; -1 outside them.
  tensor values;
  std::size_t launches = 0;  ///< How many have run when it is written.
};

/// One regime's flat list of launches.
template <class Backend>
struct plan {
  using step = typename Backend::step;

  struct bound_kernel {
    std::function<void(const step&)> run;
    row_kind rows;  ///< A step with no outputs skips the kernels that work on them.
  };

  std::vector<bound_kernel> launches;
  std::vector<lowered_stage> stages;  ///< Names the launches, in order.
  std::vector<std::size_t> offsets;   ///< Of each buffer in the arena.
  std::vector<stored_key> keys;
  std::vector<page_run> pools;  ///< The whole cache. The first is `batch_view::history`.
  /// The first planned length whose keys differ from those of shorter sequences.
  int special_length = std::numeric_limits<int>::max();
  tensor logits;

  /// With a profiler, each stage and each group gets a range.
  void run(const step& batch, profiler* ranges) const {
    auto launch = launches.begin();
    for (std::size_t stage = 0; stage < stages.size(); ++stage) {
      const profile_range stage_range(ranges, "primary", std::to_string(stage));
      for (const lowered_group& group : stages[stage]) {
        const profile_range group_range(ranges, "", group.name);
        for (std::size_t i = 0; i < group.kernels.size(); ++i, ++launch) {
          if (launch->rows == row_kind::tokens || batch.batch.outputs > 0) launch->run(batch);
        }
      }
    }
  }
};

}  // namespace stagecraft
