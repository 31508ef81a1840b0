#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/checkpoint/weight_loader.hpp"
#include "stagecraft/dispatch/host.hpp"
#include "stagecraft/dispatch/registrar.hpp"
#include "stagecraft/engine/choose_codings.hpp"
#include "stagecraft/engine/load_options.hpp"
#include "stagecraft/engine/model.hpp"
#include "stagecraft/engine/model_definition.hpp"

namespace stagecraft {

inline int thread_count(const load_options& options) {
  return options.threads > 0 ? options.threads : host_threads();
}

/// A model's limits, memory and plans: the part of loading that back ends share.
class lowered_model {
 public:
  static constexpr int page_tokens = 64;

  /// What the back end needs beside the block, given the limits, the weights' bytes and a step's launches.
  using overhead = std::function<std::size_t(const batch_limits&, std::size_t, std::size_t)>;

  /// Sizes everything to fit `available_bytes` and the options' limit, or throws. Allocates nothing.
  [[gnu::cold]] lowered_model(const model_definition& definition, const target& device,
                              const tensor_source& source, const load_options& options,
                              std::size_t available_bytes, overhead other_bytes = {})
      : lower_(definition.lower),
        other_bytes_(std::move(other_bytes)),
        taps_(options.taps),
        memory_(as_asked(device, definition, options), first_limits(definition, options)),
        twin_({}, memory_.limits()),
        rules_{definition.backend, options.ops, options.edits, options.share} {
    const model_survey survey(definition, memory_.device(), options);
    if (options.share.peers) check_share(survey, definition.family);
    choose_kernels(survey, definition, options);
    take_codings(detail::coding_chooser(definition, device, source, options).choose(survey.memory));
    lower_all();
    const bool limited = options.memory_limit > 0 && options.memory_limit <= available_bytes;
    const std::size_t room = limited ? options.memory_limit : available_bytes;
    const int wanted_context = context_of(definition, options);
    if (options.cache_tokens == 0) shrink_cache(room, limited, options, wanted_context);
    const memory_need need = measure();
    constexpr double mib = 1 << 20;
    require(need.total() <= room,
            "not enough memory: the model needs {:.0f} MiB ({:.0f} of weights, {:.0f} of activations and "
            "buffers, "
            "{:.0f} for a cache of {} tokens) and {:.0f} MiB {}",
            static_cast<double>(need.total()) / mib, static_cast<double>(need.weight_bytes) / mib,
            static_cast<double>(need.arena_bytes + need.other_bytes) / mib,
            static_cast<double>(need.cache_bytes) / mib, cache_tokens(), static_cast<double>(room) / mib,
            limited ? "is the memory_limit" : "are free");
    if (options.cache_tokens == 0 && cache_tokens() < wanted_context) {
      options.events.warn(fmt::format("{} limits the context to {} of the model's {} tokens",
                                      limited ? "memory_limit" : "free memory", cache_tokens(),
                                      wanted_context));
    }
    info_ = {.family = definition.family,
             .backend = definition.backend.name,
             .type = device.type,
             .vocab_size = definition.vocab_size,
             .max_context = std::min(wanted_context, cache_tokens()),
             .limits = memory_.limits(),
             .memory = need,
             .special_length = plan_of({}).special_length,
             .ops = std::move(info_.ops),
             .rewinds = !plan_of({}).has_page_state,
             .formats = formats_in_use()};
  }

  [[nodiscard]] const model_info& info() const { return info_; }
  [[nodiscard]] const resources& memory() const { return memory_; }
  /// The host's memory for the operations that run as their twins.
  [[nodiscard]] const resources& twin_memory() const { return twin_; }
  [[nodiscard]] bool has_twins() const { return !info_.ops.on_host.empty(); }
  [[nodiscard]] int arenas() const { return rules_.share.step_parts(); }
  [[nodiscard]] const plan& plan_of(regime kind, int arena = 0) const {
    return plans_.at((arena * regime::count) + kind.index());
  }
  [[nodiscard]] const plan& plan_for(const batch_shape& batch, int arena = 0) const {
    return plan_of(regime_of(batch), arena);
  }

  [[nodiscard]] regime regime_of(const batch_shape& batch) const {
    const regime kind = regime::of(batch, memory_.device());
    const bool is_apart = rules_.choices.compile_mode && kind.one_token_each && batch.tokens == 1;
    return is_apart ? regime::single() : kind;
  }

  /// Binds the plans to a block of `info().memory.block_bytes()` bytes and, if it `has_twins`, to one for
  /// them.
  [[gnu::cold]] void place(void* block, void* twin_block) {
    memory_.place(block);
    twin_.place(twin_block);
    lower_all();
  }

  [[nodiscard]] std::byte* cache() { return static_cast<std::byte*>(memory_.cache(0)); }
  [[nodiscard]] token_id* history() { return static_cast<token_id*>(memory_.cache(0)); }
  [[nodiscard]] const std::vector<page_run>& pools() const { return plan_of({}).own.pools; }

  /// A plan that also stores `keys`, and the most tokens that the arena then has room for.
  [[gnu::cold]] std::pair<plan, int> plan_with(regime kind, std::vector<std::string> keys) {
    const std::string names = fmt::format("{}", fmt::join(keys, ", "));
    keys.insert(keys.end(), taps_.begin(), taps_.end());
    for (int rows = memory_.limits().outputs; rows > 0; rows /= 2) {
      resources trial = memory_;
      resources twin = twin_;
      trial.place(nullptr);
      twin.place(nullptr);
      plan result;
      lower(trial, twin, kind, result, {keys, rows});
      if (trial.need().weight_bytes != memory_.need().weight_bytes) break;
      if (trial.need() != memory_.need()) continue;
      lower(memory_, twin_, kind, result, {keys, rows});
      return {std::move(result), rows};
    }
    fail("to tap {}, the weights must be laid out for it: name it in load_options::taps", names);
  }

 private:
  [[gnu::cold]] void check_share(const model_survey& survey, std::string_view family) {
    const model_share& share = rules_.share;
    bool splits = share.tensor_ranks == 1;
    for (const routed_op& op : survey.ops) {
      rules_.layers = std::max(rules_.layers, op.layer + 1);
      splits = splits || (op.layer >= 0 && op.is_summed);
    }
    require(splits, "{} cannot be split among tensor ranks: the linears of its layers declare no split",
            family);
    require(share.stages == 1 || share.stages <= rules_.layers,
            "{} has {} layers, too few for {} pipeline stages", family, rules_.layers, share.stages);
  }

  [[gnu::cold]] void choose_kernels(const model_survey& survey, const model_definition& definition,
                                    const load_options& options) {
    routes_ = survey.ops;
    registrar chooser(rules_, memory_.device(), routes_, options.events);
    chooser.route(routes_);
    if (options.ops.compile_mode) {
      single_routes_ = model_survey(definition, memory_.device(), options, regime::single()).ops;
      chooser.route(single_routes_);
    }
    info_.ops = chooser.report();
    if (!has_twins() || !definition.twin) return;
    for (const routed_op& op : model_survey(definition.twin(), {}, options).ops) {
      for (const kernel_request& request : op.requests) rules_.twins.emplace(request.call, request.twin);
    }
  }

  [[gnu::cold]] void take_codings(weight_codings codings) {
    const target device = memory_.device();
    // A user's kernel gets plain weights, so a table that only such a kernel multiplies stays plain for its
    // lookup too. Nor is one packed that such a kernel looks up.
    if (!rules_.choices.kernels.empty()) {
      plan discarded;
      lower(memory_, twin_, {}, discarded, {});
      for (const auto& [request, use] : memory_.uses()) {
        const auto coded = codings.find(request.parts);
        if (coded == codings.end()) continue;
        const bool is_packed = coded->second.coding.format->is_lossless();
        if (use == weight_use::lookup || (is_packed && memory_.is_read_plain(request))) codings.erase(coded);
      }
    }
    memory_ = {device, memory_.limits(), codings, arenas()};
    twin_ = {{.fp8_cache = device.fp8_cache},
             memory_.limits(),
             detail::rounding_only(std::move(codings)),
             arenas()};
  }

  [[gnu::cold]] [[nodiscard]] std::vector<std::string_view> formats_in_use() const {
    std::set<std::string_view> names;
    for (const auto& [request, view] : memory_.weights_to_load()) {
      if (view.coding.format != nullptr) names.insert(view.coding.format->name);
    }
    return {names.begin(), names.end()};
  }

  static target as_asked(target device, const model_definition& definition, const load_options& options) {
    require(device.has_fp8_cache || !options.quantize.fp8_cache, "the {} back end has no FP8 cache",
            definition.backend.name);
    device.fp8_cache = options.quantize.fp8_cache;
    return device;
  }

  static batch_limits first_limits(const model_definition& definition, const load_options& options) {
    require_between("max_context", options.max_context, 0,
                    std::max(definition.max_positions, definition.extrapolates ? 1 << 21 : 0));
    require_between("cache_tokens", options.cache_tokens, 0, 1 << 30);
    require_between("max_sequences", options.max_sequences, 1, 4096);
    require_between("max_batch_tokens", options.max_batch_tokens, 1, 1 << 16);
    require_between("threads", options.threads, 0, 1024);
    require(options.cache_tokens == 0 || options.cache_tokens >= options.max_context,
            "cache_tokens is {}; it must hold max_context, {}", options.cache_tokens, options.max_context);
    const std::int64_t context = round_up(context_of(definition, options), page_tokens);
    const std::int64_t each = options.memory_limit > 0 ? context : std::min<std::int64_t>(context, 512);
    const auto usable =
        static_cast<int>(std::min<std::int64_t>(std::max(context, each * options.max_sequences), 1 << 30));
    return limits_for(ceil_div(options.cache_tokens > 0 ? options.cache_tokens : usable, page_tokens),
                      options, context_of(definition, options));
  }

  static int context_of(const model_definition& definition, const load_options& options) {
    return options.max_context > 0 ? options.max_context : definition.max_positions;
  }

  static batch_limits limits_for(int pages, const load_options& options, int context) {
    const int sequences = std::min(options.max_sequences, options.max_batch_tokens);
    constexpr int scored_together = 256;
    // Sequences that share pages may together be this many times as long as the cache.
    constexpr std::int64_t most_sharing = 8;
    const std::int64_t entries =
        std::min(std::int64_t{sequences} * ceil_div(context, page_tokens), most_sharing * pages);
    return {.tokens = options.max_batch_tokens,
            .sequences = sequences,
            .outputs = std::clamp(scored_together, sequences, options.max_batch_tokens),
            .pages = pages,
            .page_tokens = page_tokens,
            .shared_pages = static_cast<int>(std::max<std::int64_t>(entries - pages, 0))};
  }

  [[nodiscard]] int cache_tokens() const { return memory_.limits().pages * page_tokens; }

  [[nodiscard]] memory_need measure() const {
    memory_need need = memory_.need();
    if (other_bytes_)
      need.other_bytes = other_bytes_(memory_.limits(), need.weight_bytes, plan_of({}).launches.size());
    if (has_twins() && !memory_.device().on_gpu) need.other_bytes += twin_.need().block_bytes();
    return need;
  }

  /// Gives the cache all the room that the rest leaves or, without a limit, half. The rest grows with the
  /// cache, so its size for the least cache and for the wanted one give a first guess.
  [[gnu::cold]] void shrink_cache(std::size_t room, bool limited, const load_options& options, int context) {
    const auto resize = [&](int pages) {
      memory_ = memory_.with(limits_for(pages, options, context));
      twin_ = twin_.with(memory_.limits());
      lower_all();
      return measure().total();
    };
    const memory_need wanted = measure();
    const int most = memory_.limits().pages;
    const int least = std::max(1, ceil_div(options.max_context, page_tokens));
    if (wanted.total() <= room && (limited || wanted.cache_bytes <= room - wanted.total())) return;
    const std::size_t smallest = resize(least);
    if (smallest >= room || most <= least) return;
    const std::size_t goal = limited ? room : smallest + ((room - smallest) / 2);
    const std::size_t page_bytes =
        std::max<std::size_t>(1, ceil_div<std::size_t>(wanted.total() - smallest, most - least));
    auto pages = static_cast<int>(std::min<std::size_t>(most, least + ((goal - smallest) / page_bytes)));
    for (std::size_t bytes = resize(pages); bytes > goal; bytes = resize(pages))
      pages = std::max(least, pages - static_cast<int>(ceil_div(bytes - goal, page_bytes)));
  }

  [[gnu::cold]] void lower(resources& memory, resources& twin, regime kind, plan& result,
                           const tapping& taps) const {
    plan_builder builder(result, memory, twin, kind, rules_, kind.one_token ? single_routes_ : routes_, taps);
    lower_(builder);
    builder.finish();
  }

  [[gnu::cold]] void lower_all() {
    for (int i = 0; i < regime::count * arenas(); ++i) {
      const regime kind = regime::at(i % regime::count);
      if (kind.one_token ? rules_.choices.compile_mode : !kind.few_tokens || memory_.device().few_tokens > 0)
        lower(memory_, twin_, kind, plans_.at(i), {.keys = taps_, .arena = i / regime::count});
    }
  }

  std::function<void(plan_builder&)> lower_;
  overhead other_bytes_;
  std::vector<std::string> taps_;
  resources memory_;
  resources twin_;
  routing rules_;
  std::vector<routed_op> routes_;
  std::vector<routed_op> single_routes_;  ///< For one token, in compile mode.
  std::vector<plan> plans_ = std::vector<plan>(regime::count * arenas());
  model_info info_;
};

}  // namespace stagecraft
