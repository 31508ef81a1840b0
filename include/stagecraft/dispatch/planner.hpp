#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/dispatch/backend.hpp"
#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/dispatch/plan.hpp"
#include "stagecraft/dispatch/resources.hpp"
#include "stagecraft/graph/fusion.hpp"
#include "stagecraft/graph/memory_plan.hpp"

namespace stagecraft {

/// What a plan must show of its work.
struct tapping {
  std::span<const std::string> keys = {};  ///< Fusion may not hide these.
  int most_rows = std::numeric_limits<int>::max();
};

/// Lowers a model's list to the plan of one regime. Operations ask it for memory and give it launches.
template <class Backend>
class planner {
 public:
  using backend = Backend;

  planner(resources& memory, regime kind, plan<Backend>& result, const tapping& taps = {})
      : memory_(memory), kind_(kind), plan_(result), taps_(taps) {}

  /// Lowers a block from the key "tokens" to the key "next_tokens".
  template <class Block>
  void lower_model(const Block& list) {
    plan_.launches.clear();
    plan_.stages.clear();
    plan_.keys.clear();
    plan_.pools.clear();
    paged(sizeof(token_id));
    lower<fusion_rules>(list, values{"tokens"_key = token_ids{}}, *this);
    memory_plan arena = plan_memory(buffers_, buffer_alignment);
    plan_.offsets = std::move(arena.offsets);
    memory_.grow(arena.bytes, cache_bytes_);
  }

  [[nodiscard]] const target& device() const { return memory_.device(); }
  [[nodiscard]] const batch_limits& limits() const { return memory_.limits(); }
  [[nodiscard]] regime kind() const { return kind_; }

  weight_view weight(const weight_request& request) { return memory_.weight(request); }
  const void* vector(const weights& name, int size) { return weight({{{name.name(), size}}}).data; }
  const float* constant(const std::vector<float>& table) { return memory_.constant(table); }
  void* zeros(std::size_t bytes) { return memory_.zeros(bytes); }

  /// Arena memory for the current operation alone.
  void* scratch(std::size_t bytes) {
    buffers_.push_back({bytes, now_, now_});
    return memory_.placed() ? memory_.arena(plan_.offsets[buffers_.size() - 1]) : nullptr;
  }

  /// A tensor in the arena, which lives until the last operation that reads it.
  tensor allocate(int width, row_kind rows, element_type type) {
    int most = std::min(rows == row_kind::tokens ? limits().tokens : limits().outputs, taps_.most_rows);
    if (kind_.few_tokens) most = std::min(most, device().few_tokens);
    void* data = scratch(static_cast<std::size_t>(most) * width * size_of(type));
    return {data, width, type, rows, static_cast<int>(buffers_.size()) - 1};
  }
  tensor allocate_like(const tensor& other) { return allocate(other.width, other.rows, other.type); }

  /// Memory with `token_bytes` for each token of the cache. It has one page more than the limit, for the rows
  /// that pad a batch.
  void* paged(std::size_t token_bytes) {
    const page_run& pool =
        plan_.pools.emplace_back(page_run{cache_bytes_, token_bytes * limits().page_tokens});
    cache_bytes_ = round_up(pool.start_of(limits().pages + 1), buffer_alignment);
    return memory_.cache(pool.offset);
  }

  /// The next layer of the KV cache.
  kv_cache_view cache(const head_shape& shape) {
    const std::size_t bytes = shape.kv_width() * size_of(device().type);
    return {paged(bytes), paged(bytes), shape.kv_heads, shape.head_size, limits().page_tokens};
  }

  /// Says that a sequence planned to reach `length` gets other keys than a shorter one, so they share none.
  void differ_from_length(int length) { plan_.special_length = std::min(plan_.special_length, length); }

  /// Keeps `logits` readable after the step.
  void expose_logits(const tensor& logits) {
    plan_.logits = logits;
    buffers_[logits.buffer].last = std::numeric_limits<int>::max();
  }

  /// Adds the back end's kernel for a call, which has a `kernel_name` and an `output` tensor.
  template <class Call>
  void launch(const Call& call) {
    plan_.stages.back().back().kernels.push_back(Call::kernel_name);
    const auto kernel = kernel_for(Backend{}, call);
    plan_.launches.push_back(
        {[call, kernel](const typename Backend::step& step) { kernel(call, step); }, call.output.rows});
  }

  // What `lower` calls.

  void yield() { stage_open_ = false; }

  void round(bool begins) {
    if (begins && depth_ == 0) ++layer_;
    depth_ += begins ? 1 : -1;
  }

  template <class Member>
  void alone(Member member) {
    begin_group(member);
    const auto run = [&](const auto*... inputs) { return member.op.lower(*this, *inputs...); };
    finish(member, std::apply(run, member.op.inputs(member.state)));
  }

  template <class Before, class Anchor, class After>
  void fused(Before before, Anchor anchor, After after) {
    auto all = std::tuple_cat(before, std::tuple(anchor), after);
    if constexpr (Backend::fuses) {
      const auto taps = [&](const auto&... members) { return (0 + ... + is_tapped(members.op.output_name)); };
      auto& last = std::get<std::tuple_size_v<decltype(all)> - 1>(all);
      if (device().fuse && taps(anchor) + std::apply(taps, after) == taps(last)) {
        const auto input_of = [](const auto& member) { return *std::get<0>(member.op.inputs(member.state)); };
        const bool whole = std::apply(taps, before) == 0;
        if (whole) {
          std::apply([&](const auto&... members) { begin_group(members...); }, all);
        } else {
          std::apply([&](const auto&... members) { (alone(members), ...); }, before);
          std::apply([&](const auto&... members) { begin_group(anchor, members...); }, after);
        }
        auto call = anchor.op.describe(*this, whole ? input_of(std::get<0>(all)) : input_of(anchor));
        if (whole) std::apply([&](const auto&... members) { (members.op.join(*this, call), ...); }, before);
        return finish(last, anchor.op.emit(*this, join_after<0>(call, after)));
      }
    }
    std::apply([&](const auto&... members) { (alone(members), ...); }, all);
  }

 private:
  [[nodiscard]] int is_tapped(std::string_view key) const {
    return std::ranges::count(taps_.keys, key) > 0 ? 1 : 0;
  }

  template <class Op, class Output>
  void finish(detail::member<Op>& member, const Output& output) {
    if constexpr (std::is_same_v<Output, tensor>)
      plan_.keys.push_back(
          {Op::output_name, debug_name<Op>(), depth_ > 0 ? layer_ : -1, output, plan_.launches.size()});
    member.op.set_output(member.state, output);
  }

  template <std::size_t Index, class Call, class After>
  auto join_after(const Call& call, const After& after) {
    if constexpr (Index == std::tuple_size_v<After>) {
      return call;
    } else {
      const auto& member = std::get<Index>(after);
      const auto join = [&](const auto*... inputs) { return member.op.join(call.tail, inputs...); };
      return join_after<Index + 1>(call.with(std::apply(join, member.op.inputs(member.state))), after);
    }
  }

  template <class... Ops>
  void begin_group(const detail::member<Ops>&... members) {
    ++now_;
    if (!std::exchange(stage_open_, true)) plan_.stages.emplace_back();
    plan_.stages.back().push_back({fmt::format("{}", fmt::join({debug_name<Ops>()...}, "+")), {}});
    const auto keep = [&](const auto*... inputs) { (keep_alive(inputs), ...); };
    (std::apply(keep, Ops::inputs(members.state)), ...);
  }

  void keep_alive(const void* /*not_a_tensor*/) {}
  void keep_alive(const tensor* input) {
    if (input != nullptr) buffers_[input->buffer].last = std::max(buffers_[input->buffer].last, now_);
  }

  resources& memory_;
  regime kind_;
  plan<Backend>& plan_;
  tapping taps_;
  std::vector<lifetime> buffers_;
  std::size_t cache_bytes_ = 0;
  int now_ = 0;
  int layer_ = -1;
  int depth_ = 0;
  bool stage_open_ = false;
};

}  // namespace stagecraft
