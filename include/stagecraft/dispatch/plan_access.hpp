#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/dispatch/plan.hpp"
#include "stagecraft/dispatch/resources.hpp"
#include "stagecraft/graph/memory_plan.hpp"

namespace stagecraft {

/// What a plan must show of its work.
struct tapping {
  std::span<const std::string> keys = {};  ///< Fusion may not hide these.
  int most_rows = std::numeric_limits<int>::max();
  int arena = 0;
};

namespace detail {

/// A plan's part of one block of memory: the back end's, or the host's for twins.
struct plan_side {
  resources& memory;
  plan_layout& layout;
  std::vector<lifetime> buffers = {};
  std::size_t cache_bytes = 0;
};

/// How the current group's output lies among the tensor ranks.
struct output_share {
  row_share held = row_share::whole;
  bool is_summand = false;
  int gathered_width = 0;
};

/// A plan being written.
struct plan_draft {
  plan& result;
  regime kind;
  tapping taps;
  bool compile_mode;
  plan_side own;
  plan_side twin;
  const model_share& share;
  bool on_twin = false;
  bool replaced = false;                ///< A user's kernel runs the current operation.
  target device = own.memory.device();  ///< As the current operation sees it.
  int now = -1;                         ///< The current group.
  traffic bytes = {};                   ///< Of that group.
  tensor first_input = {};              ///< Of that group, in the back end's memory.
  output_share output = {};
  /// Takes, and never places, what the operations of other pipeline stages ask for.
  std::optional<resources> elsewhere = {};
};

}  // namespace detail

/// What an operation may ask of the plan that it is lowered into.
class plan_access {
 public:
  explicit plan_access(detail::plan_draft& draft) : draft_(&draft) {}

  [[nodiscard]] const target& device() const { return draft_->device; }
  [[nodiscard]] const batch_limits& limits() const { return draft_->own.memory.limits(); }
  [[nodiscard]] regime kind() const { return draft_->kind; }
  [[nodiscard]] bool compile_mode() const { return draft_->compile_mode; }

  [[nodiscard]] const model_share& share() const { return draft_->share; }
  /// Says that this rank writes only a part of each row,
  void writes_share(row_share part) { draft_->output.held = part; }
  /// or a summand of it, which load then adds to the other ranks',
  void sum_over_ranks() { draft_->output = {.is_summand = true}; }
  /// or a slice, which load then joins to theirs and cuts to `width`.
  void gather_over_ranks(int width) { draft_->output = {.gathered_width = width}; }

  /// With any `use` but `other`, the weight may be coded.
  [[gnu::cold]] weight_view weight(const weight_request& request, weight_use use = weight_use::other) {
    const weight_view view = memory().weight(request, draft_->replaced ? weight_use::other : use);
    const bool coded = view.coding.format != nullptr && device().coded_bytes != nullptr;
    const std::size_t bits = coded ? view.coding.format->bits : 8 * size_of(device().type);
    if (use != weight_use::lookup) draft_->bytes.weights += bits * view.rows * view.columns / 8;
    return view;
  }
  /// Whether a `linear_call` with the weight needs `scratch`.
  [[nodiscard]] bool copies_input(const weight_request& request) {
    return !draft_->replaced && memory().copies_input(request);
  }
  [[gnu::cold]] const void* vector(const weights& name, int size) {
    return weight({{{name.name(), size}}}).data;
  }
  /// Tells profiles that a token reads only this share of the operation's weights.
  void reads_part_of_weights(double share) { draft_->bytes.weight_share = share; }
  const float* table(const table_request& request) { return memory().table(request); }
  const float* constant(const std::vector<float>& values) { return memory().constant(values); }
  void* zeros(std::size_t bytes) { return memory().zeros(bytes); }

  /// Arena memory for the current operation alone.
  [[gnu::cold]] void* scratch(std::size_t bytes) {
    detail::plan_side& to = side();
    to.buffers.push_back({bytes, draft_->now, draft_->now});
    return to.memory.placed() ? to.memory.arena(to.layout.offsets[to.buffers.size() - 1], draft_->taps.arena)
                              : nullptr;
  }

  /// A tensor in the arena, which lives until the last operation that reads it.
  [[gnu::cold]] tensor allocate(int width, row_kind rows, element_type type) {
    int most =
        std::min(rows == row_kind::tokens ? limits().tokens : limits().outputs, draft_->taps.most_rows);
    if (kind().few_tokens) most = std::min(most, std::max(draft_->own.memory.device().few_tokens, 1));
    void* data = scratch(static_cast<std::size_t>(most) * width * size_of(type));
    return {data, width, type, rows, static_cast<int>(side().buffers.size()) - 1};
  }
  tensor allocate_like(const tensor& other) { return allocate(other.width, other.rows, other.type); }

  /// Memory with `bytes`, a multiple of 16, for each page of the cache, which follows the page when the
  /// engine shares or copies it. It has one page more than the limit, for the rows that pad a batch.
  [[gnu::cold]] void* for_each_page(std::size_t bytes) {
    draft_->result.has_page_state = true;
    return add_pool(bytes);
  }

  /// The same, with `token_bytes` for each token.
  void* paged(std::size_t token_bytes) {
    draft_->bytes.each_cached_token += token_bytes;
    return add_pool(token_bytes * limits().page_tokens);
  }

  /// The next layer of the KV cache. Only the library's attention can take one that `may_be_fp8`.
  kv_cache_view cache(const head_shape& shape, bool may_be_fp8 = false) {
    const bool in_fp8 = may_be_fp8 && device().fp8_cache && !draft_->replaced;
    require(!in_fp8 || !device().on_gpu || shape.head_size % 64 == 0,
            "attention: head_dim is {}; an FP8 cache needs a multiple of 64", shape.head_size);
    const std::size_t bytes = shape.kv_width() * (in_fp8 && device().on_gpu ? 1 : size_of(device().type));
    return {paged(bytes), paged(bytes), shape.kv_heads, shape.head_size, limits().page_tokens, in_fp8};
  }

  /// Says that a sequence planned to reach `length` gets other keys than a shorter one, so they share none.
  void differ_from_length(int length) {
    draft_->result.special_length = std::min(draft_->result.special_length, length);
  }

  /// Keeps `logits`, the operation's first input, readable after the step.
  void expose_logits(const tensor& logits) {
    const tensor& kept = draft_->result.logits = draft_->on_twin ? draft_->first_input : logits;
    draft_->result.first_draw = draft_->result.launches.size();
    draft_->own.buffers[kept.buffer].last = std::numeric_limits<int>::max();
  }

 private:
  detail::plan_side& side() { return draft_->on_twin ? draft_->twin : draft_->own; }
  resources& memory() { return draft_->elsewhere ? *draft_->elsewhere : side().memory; }

  [[gnu::cold]] void* add_pool(std::size_t bytes) {
    if (draft_->elsewhere) return nullptr;
    detail::plan_side& to = side();
    const page_run& pool = to.layout.pools.emplace_back(page_run{to.cache_bytes, bytes});
    to.cache_bytes = round_up(pool.start_of(limits().pages + 1), buffer_alignment);
    return to.memory.cache(pool.offset);
  }

  detail::plan_draft* draft_;
};

}  // namespace stagecraft
