#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/core/profiler.hpp"
#include "stagecraft/core/tensor.hpp"
#include "stagecraft/dispatch/bound_kernel.hpp"

namespace stagecraft {

/// The bytes that a group moves.
struct traffic {
  std::size_t weights = 0;
  std::size_t each_token = 0;
  std::size_t each_output = 0;
  std::size_t each_cached_token = 0;
  double weight_share = 1;  ///< The part of the weights that one token reads, taken to be chosen at random.

  [[nodiscard]] std::size_t of(const batch_shape& batch, std::size_t cached_tokens) const {
    const double read = static_cast<double>(weights) * (1 - std::pow(1 - weight_share, batch.tokens));
    return static_cast<std::size_t>(read) + (each_token * batch.tokens) + (each_output * batch.outputs) +
           (each_cached_token * cached_tokens);
  }

  friend bool operator==(const traffic&, const traffic&) = default;
};

/// Operations that were lowered together, and the kernels that they became.
struct lowered_group {
  std::string name;  ///< The operations' debug names, joined by "+".
  std::vector<std::string_view> kernels;
  bool on_host = false;  ///< It runs as its native twin, on copies of its inputs.
  traffic bytes = {};

  friend bool operator==(const lowered_group&, const lowered_group&) = default;
};

using lowered_stage = std::vector<lowered_group>;

/// A key whose tensor a plan stores. Groups are counted through all stages.
struct stored_key {
  std::string_view name;
  std::string_view op;  ///< Its writer.
  int layer = -1;       ///< Counts the rounds of the outermost repeats; -1 outside them.
  tensor values;
  std::size_t launches = 0;  ///< How many have run when it is written.
  int order = 0;             ///< Its writer's place among all operations, fused or not.
  int group = 0;
  std::vector<int> readers = {};
};

/// Where one plan's buffers lie in a block of memory.
struct plan_layout {
  std::vector<std::size_t> offsets;  ///< Of each buffer in the arena.
  std::vector<page_run> pools;       ///< The whole cache. The first is `batch_view::history`.
};

/// One step, as the back end's kernels and as the twins on the host see it.
struct running_step {
  any_step own;
  any_step twin = {};
  std::size_t cached_tokens = 0;  ///< Of all its sequences, with the new ones.
};

/// One regime's flat list of launches.
struct plan {
  struct launch {
    bound_kernel kernel;
    row_kind rows;  ///< A step with no outputs skips the kernels that work on them.
    bool on_twin;
  };

  std::vector<launch> launches;
  std::vector<lowered_stage> stages;  ///< Names the launches, in order.
  std::vector<stored_key> keys;
  plan_layout own;
  plan_layout twin;
  /// The first planned length whose keys differ from those of shorter sequences.
  int special_length = std::numeric_limits<int>::max();
  bool has_page_state = false;  ///< Some memory is kept for each page, and not for each of its tokens.
  tensor logits;
  std::size_t first_draw = 0;       ///< The first launch that reads the logits to sample them.
  std::vector<std::size_t> yields;  ///< How many launches have run whenever a transfer is under way.

  void run(const running_step& step, std::size_t first, std::size_t end) const {
    for (const launch& next : std::span(launches).subspan(first, end - first)) {
      if (next.rows == row_kind::tokens || step.own.batch->outputs > 0)
        next.kernel(next.on_twin ? step.twin : step.own);
    }
  }

  /// With a profiler, each stage and each group gets a range.
  void run(const running_step& step, std::size_t first, std::size_t end, profiler* ranges) const {
    if (ranges == nullptr) return run(step, first, end);
    std::size_t next = 0;
    for (std::size_t stage = 0; stage < stages.size(); ++stage) {
      std::optional<profile_range> stage_range;
      for (const lowered_group& group : stages[stage]) {
        const std::size_t own = std::exchange(next, next + group.kernels.size());
        if (own < first || next > end) continue;
        if (!stage_range) stage_range.emplace(ranges, "primary", std::to_string(stage));
        run_profiled(step, group, own, *ranges);
      }
    }
  }

  void run(const running_step& step, profiler* ranges) const { run(step, 0, launches.size(), ranges); }

 private:
  void run_profiled(const running_step& step, const lowered_group& group, std::size_t first,
                    profiler& ranges) const {
    const profile_range range(&ranges, "", group.name);
    const std::size_t end = first + group.kernels.size();
    const batch_view& batch = *step.own.batch;
    const bool idle = first == end || (batch.outputs == 0 && launches[end - 1].rows == row_kind::outputs);
    if (idle || !ranges.measures()) return run(step, first, end);
    ranges.measured({group.name, batch.tokens, step.own.link->seconds_of([&] { run(step, first, end); }),
                     group.bytes.of(batch, step.cached_tokens)});
  }
};

}  // namespace stagecraft
