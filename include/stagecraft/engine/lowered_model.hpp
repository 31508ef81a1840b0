#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "stagecraft/checkpoint/weight_loader.hpp"
#include "stagecraft/dispatch/host.hpp"
#include "stagecraft/dispatch/planner.hpp"
#include "stagecraft/engine/load_options.hpp"
#include "stagecraft/engine/model.hpp"

namespace stagecraft {

/// A family's list for one config, with its type erased.
template <class Backend>
struct model_definition {
  std::string_view family;
  tensor_names names;
  int vocab_size = 0;
  int max_positions = 0;
  std::function<void(planner<Backend>&)> lower;
};

inline int thread_count(const load_options& options) {
  return options.threads > 0 ? options.threads : host_threads();
}

/// A model's limits, memory and plans: the part of loading that back ends share.
template <class Backend>
class lowered_model {
 public:
  static constexpr int page_tokens = 64;

  /// Sizes everything to fit `available_bytes`, or throws. Allocates nothing.
  lowered_model(const model_definition<Backend>& definition, const target& device,
                const load_options& options, std::size_t available_bytes)
      : lower_(definition.lower), memory_(device, first_limits(definition, options)) {
    lower_all();
    const int wanted_context = options.max_context > 0 ? options.max_context : definition.max_positions;
    if (options.cache_tokens == 0) shrink_cache(available_bytes, options.max_context);
    const memory_need& need = memory_.need();
    constexpr double mib = 1 << 20;
    require(need.total() <= available_bytes,
            "not enough memory: the model needs {:.0f} MiB ({:.0f} of weights, {:.0f} of activations, {:.0f} "
            "for a cache of {} tokens) and {:.0f} MiB are free",
            static_cast<double>(need.total()) / mib, static_cast<double>(need.weight_bytes) / mib,
            static_cast<double>(need.arena_bytes) / mib, static_cast<double>(need.cache_bytes) / mib,
            cache_tokens(), static_cast<double>(available_bytes) / mib);
    if (options.cache_tokens == 0 && cache_tokens() < wanted_context) {
      options.events.warn(fmt::format("free memory limits the context to {} of the model's {} tokens",
                                      cache_tokens(), wanted_context));
    }
    info_ = {definition.family,
             Backend::name,
             device.type,
             definition.vocab_size,
             std::min(wanted_context, cache_tokens()),
             memory_.limits(),
             need};
  }

  [[nodiscard]] const model_info& info() const { return info_; }
  [[nodiscard]] const resources& memory() const { return memory_; }
  [[nodiscard]] const plan<Backend>& plan_of(regime kind) const { return plans_.at(kind.index()); }
  [[nodiscard]] const plan<Backend>& plan_for(const batch_shape& batch) const {
    return plan_of(regime::of(batch, memory_.device()));
  }

  /// Throws unless the checkpoint has every weight, in its shape.
  void check(const weight_loader& loader) const {
    for (const auto& [request, view] : memory_.weights_to_load()) loader.check(request);
  }

  /// Binds the plans to a block of `info().memory.total()` bytes.
  void place(void* block) {
    memory_.place(block);
    lower_all();
  }

 private:
  static batch_limits first_limits(const model_definition<Backend>& definition, const load_options& options) {
    const auto in_range = [](std::string_view name, int value, int least, int most) {
      require(value >= least && value <= most, "{} is {}; it must be from {} to {}", name, value, least,
              most);
    };
    in_range("max_context", options.max_context, 0, definition.max_positions);
    in_range("cache_tokens", options.cache_tokens, 0, 1 << 30);
    in_range("max_sequences", options.max_sequences, 1, 4096);
    in_range("max_batch_tokens", options.max_batch_tokens, options.max_sequences, 1 << 16);
    in_range("threads", options.threads, 0, 1024);
    require(options.cache_tokens == 0 || options.cache_tokens >= options.max_context,
            "cache_tokens is {}; it must hold max_context, {}", options.cache_tokens, options.max_context);
    // One sequence of full length, or more if they are short.
    constexpr std::int64_t roomy_tokens = 32768;
    const std::int64_t context =
        round_up(options.max_context > 0 ? options.max_context : definition.max_positions, page_tokens);
    const auto usable =
        static_cast<int>(std::max(context, std::min(context * options.max_sequences, roomy_tokens)));
    constexpr int scored_together = 256;
    return {.tokens = options.max_batch_tokens,
            .sequences = options.max_sequences,
            .outputs = std::clamp(scored_together, options.max_sequences, options.max_batch_tokens),
            .pages = ceil_div(options.cache_tokens > 0 ? options.cache_tokens : usable, page_tokens),
            .page_tokens = page_tokens};
  }

  [[nodiscard]] int cache_tokens() const { return memory_.limits().pages * page_tokens; }

  void shrink_cache(std::size_t available_bytes, int least_tokens) {
    const memory_need need = memory_.need();
    const std::size_t room =
        (available_bytes - std::min(available_bytes, need.weight_bytes + need.arena_bytes)) / 2;
    if (need.cache_bytes <= room) return;
    batch_limits limits = memory_.limits();
    limits.pages = std::max({1, ceil_div(least_tokens, page_tokens),
                             static_cast<int>(room / ceil_div<std::size_t>(need.cache_bytes, limits.pages))});
    memory_ = resources(memory_.device(), limits);
    lower_all();
  }

  void lower_all() {
    for (int i = 0; i < regime::count; ++i) {
      const regime kind = regime::at(i);
      if (kind.few_tokens && memory_.device().few_tokens == 0) continue;
      planner<Backend> builder(memory_, kind, plans_.at(i));
      lower_(builder);
    }
  }

  std::function<void(planner<Backend>&)> lower_;
  resources memory_;
  std::array<plan<Backend>, regime::count> plans_;
  model_info info_;
};

}  // namespace stagecraft
