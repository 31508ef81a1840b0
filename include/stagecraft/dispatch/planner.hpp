#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <string_view>
#include <tuple>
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

/// Lowers a model's list to the plan of one regime. Operations ask it for memory and give it launches.
template <class Backend>
class planner {
 public:
  using backend = Backend;

  planner(resources& memory, regime kind, plan<Backend>& result)
      : memory_(memory), kind_(kind), plan_(result) {}

  /// Lowers a block from the key "tokens" to the key "next_tokens".
  template <class Block>
  void lower_model(const Block& list) {
    plan_.launches.clear();
    plan_.stages.clear();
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
    int most = rows == row_kind::tokens ? limits().tokens : limits().outputs;
    if (kind_.few_tokens) most = std::min(most, device().few_tokens);
    void* data = scratch(static_cast<std::size_t>(most) * width * size_of(type));
    return {data, width, type, rows, static_cast<int>(buffers_.size()) - 1};
  }
  tensor allocate_like(const tensor& other) { return allocate(other.width, other.rows, other.type); }

  /// The next layer of the KV cache.
  kv_cache_view cache(const head_shape& shape) {
    const std::size_t tokens = static_cast<std::size_t>(limits().pages) * limits().page_tokens;
    const std::size_t bytes = round_up(tokens * shape.kv_width() * size_of(device().type), buffer_alignment);
    const std::size_t offset = std::exchange(cache_bytes_, cache_bytes_ + (2 * bytes));
    return {memory_.cache(offset), memory_.cache(offset + bytes), shape.kv_heads, shape.head_size,
            limits().page_tokens};
  }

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

  template <class Member>
  void alone(Member member) {
    begin_group(member);
    const auto run = [&](const auto*... inputs) { return member.op.lower(*this, *inputs...); };
    member.op.set_output(member.state, std::apply(run, member.op.inputs(member.state)));
  }

  template <class Before, class Anchor, class After>
  void fused(Before before, Anchor anchor, After after) {
    auto all = std::tuple_cat(before, std::tuple(anchor), after);
    if constexpr (Backend::fuses) {
      if (device().fuse) {
        std::apply([&](const auto&... members) { begin_group(members...); }, all);
        const auto& first = std::get<0>(all);
        auto call = anchor.op.describe(*this, *std::get<0>(first.op.inputs(first.state)));
        std::apply([&](const auto&... members) { (members.op.join(*this, call), ...); }, before);
        auto& last = std::get<std::tuple_size_v<decltype(all)> - 1>(all);
        return last.op.set_output(last.state, anchor.op.emit(*this, join_after<0>(call, after)));
      }
    }
    std::apply([&](const auto&... members) { (alone(members), ...); }, all);
  }

 private:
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
  std::vector<lifetime> buffers_;
  std::size_t cache_bytes_ = 0;
  int now_ = 0;
  bool stage_open_ = false;
};

}  // namespace stagecraft
