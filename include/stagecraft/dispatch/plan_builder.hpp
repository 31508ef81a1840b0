#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <typeindex>
#include <utility>
#include <vector>

#include "stagecraft/dispatch/edit_sites.hpp"
#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/dispatch/pipeline_cuts.hpp"
#include "stagecraft/dispatch/plan_access.hpp"
#include "stagecraft/dispatch/routing.hpp"

namespace stagecraft {

/// An operation in a list, with its types erased.
struct op_view {
  static constexpr std::size_t most_inputs = 8;

  std::string_view name;
  std::string_view key;  ///< That it writes.
  std::span<const std::string_view> input_keys;
  std::array<const tensor*, most_inputs> inputs;  ///< Null for one that is no tensor, or is never stored.
  bool is_plain = true;                           ///< Its keys hold only tensors and token ids.
  role plays = role::alone;  ///< Also `element_wise` for one that only `takes_shares` as those do.
  bool stands_alone = false;

  /// What it writes, unless it says otherwise, given that a rank holds only a part of an input's rows.
  [[gnu::cold]] [[nodiscard]] row_share share_after(std::size_t input) const {
    const row_share held = inputs[input]->share;
    if (plays == role::pair_wise && held == row_share::halves) return row_share::slice;
    const bool takes_heads =
        plays == role::attention || plays == role::head_norm || plays == role::head_rotation;
    require(plays == role::linear || plays == role::element_wise || (takes_heads && held == row_share::heads),
            R"({} cannot be split among tensor ranks: it needs all of "{}", and each holds a part)", name,
            input_keys[input]);
    return held;
  }
};

/// Writes one regime's plan, operation by operation; `planner` feeds it. Given no routed operations, it
/// surveys instead: it fuses nothing, binds no kernel, and lists the operations for the registrar.
class plan_builder {
 public:
  [[gnu::cold]] plan_builder(plan& result, resources& own, resources& twin, regime kind, const routing& rules,
                             std::span<const routed_op> routes, const tapping& taps)
      : draft_{result,     kind, taps, rules.choices.compile_mode, {own, result.own}, {twin, result.twin},
               rules.share},
        rules_(rules),
        routes_(routes),
        edits_(rules.edits) {
    result.launches.clear();
    result.stages.clear();
    result.keys.clear();
    result.yields.clear();
    result.own.pools.clear();
    result.twin.pools.clear();
    for (const bool on_twin : std::array{true, false}) {
      draft_.on_twin = on_twin;
      access().paged(sizeof(token_id));
    }
    if (!surveying() && rules.share.stage > 0) leave_stage();
  }
  plan_builder(const plan_builder&) = delete;
  plan_builder& operator=(const plan_builder&) = delete;
  ~plan_builder() = default;

  /// Places the buffers. Returns the operations, if it surveyed them.
  [[gnu::cold]] std::vector<routed_op> finish() {
    edits_.require_all_applied();
    cuts_.settle(draft_.result.keys, draft_.own.buffers);
    for (detail::plan_side* side : std::array{&draft_.own, &draft_.twin}) {
      memory_plan arena = plan_memory(side->buffers, buffer_alignment);
      side->layout.offsets = std::move(arena.offsets);
      side->memory.grow(arena.bytes, side->cache_bytes);
    }
    return std::move(surveyed_);
  }

  [[nodiscard]] plan_access access() { return plan_access(draft_); }
  /// The back end of the current operation.
  [[nodiscard]] backend_facts backend() const {
    return draft_.on_twin ? backend_facts::of<native>() : rules_.backend;
  }

  void yield() { stage_open_ = false; }

  void round(bool begins) {
    if (edits_.inside()) return;
    if (begins && depth_ == 0) ++layer_;
    if (depth_ == (begins ? 0 : 1)) edits_.forget();
    depth_ += begins ? 1 : -1;
    if (depth_ == 0 && rules_.share.stages > 1 && !surveying()) end_layer();
  }

  /// Whether the next operations can be one group.
  [[gnu::cold]] [[nodiscard]] bool can_fuse(std::span<const op_view> members) const {
    if (surveying() || !draft_.own.memory.device().fuse) return false;
    for (std::size_t i = 0; i < members.size(); ++i) {
      const routed_op& route = routes_[order_ + i];
      const std::string_view key = members[i].key;
      const bool is_needed = std::ranges::count(draft_.taps.keys, key) > 0 || edits_.need(key, layer());
      if (route.runs != routed_op::place::own || route.replacement >= 0 || members[i].stands_alone ||
          (is_needed && i + 1 < members.size()))
        return false;
    }
    return true;
  }

  /// Starts a group, or one operation. False if that is dropped.
  [[gnu::cold]] bool begin(std::span<const op_view> members) {
    order_ += members.size();
    if (surveying()) surveyed_.push_back({.name = members.front().name, .layer = layer()});
    draft_.output = {};
    for (const op_view& member : members) {
      require(member.is_plain || !rules_.share.peers,
              "{} cannot run on several ranks: only tensors can be sent", member.name);
      for (std::size_t i = 0; i < member.input_keys.size(); ++i) {
        if (member.inputs[i] == nullptr) continue;
        edits_.note(member.input_keys[i], *member.inputs[i]);
        if (member.inputs[i]->share != row_share::whole) draft_.output.held = member.share_after(i);
      }
    }
    if (route().runs == routed_op::place::dropped) return false;
    open_group();
    draft_.replaced = route().replacement >= 0;
    draft_.device.fuse = draft_.device.fuse && !surveying() && !draft_.replaced;
    for (const op_view& member : members) {
      group().name.append(group().name.empty() ? "" : "+").append(member.name);
      for (const tensor* input : member.inputs) {
        if (input != nullptr) read(*input);
      }
    }
    if (route().runs == routed_op::place::twin && !draft_.elsewhere) move_to_twin(members.front());
    return true;
  }

  /// An input of an operation that runs alone, where its kernels can read it.
  [[gnu::cold]] tensor input(const tensor& stored) {
    if (!draft_.on_twin) return stored;
    tensor copy = access().allocate(stored.width, stored.rows, element_type::f32);
    copy.share = stored.share;
    copy.ranks = stored.ranks;
    add("to_host", stored.rows, [stored, copy](const any_step& on) {
      on.link->to_host(stored, on.batch->rows_of(stored), copy.row<float>(0));
    });
    return copy;
  }

  [[gnu::cold]] void launch(const kernel_request& request, const void* call, row_kind rows) {
    if (surveying()) return surveyed_.back().requests.push_back(request);
    if (draft_.elsewhere) return;
    if (route().replacement >= 0) {
      const offered_kernel& offer = rules_.choices.kernels[route().replacement];
      if (offer.call == request.call) return add("own_kernel", rows, offer.bind(call));
    }
    binder bind = draft_.on_twin ? request.twin : request.own;
    if (const auto twin = rules_.twins.find(request.call);
        bind == nullptr && draft_.on_twin && twin != rules_.twins.end())
      bind = twin->second;
    if (bind == nullptr && rules_.backend.step == step_of<dry_run>()) return add(request.name, rows, {});
    require(bind != nullptr,
            "{} must run as its native twin, which is not in this build: name native among the back ends",
            route().name);
    add(request.name, rows, bind(call));
  }

  /// Ends a group whose last operation writes no tensor.
  [[gnu::cold]] void end() {
    if (route().runs == routed_op::place::dropped) return;
    group().bytes = draft_.bytes;
    draft_.on_twin = false;
    draft_.device = draft_.own.memory.device();
  }

  /// Ends a group. Returns the tensor that the key's readers get.
  [[gnu::cold]] tensor end(const op_view& last, tensor output) {
    if (draft_.on_twin) output = bring_back(output);
    if (rules_.share.splits_tensors()) output = share_out(output);
    end();
    if (route().runs != routed_op::place::dropped) {
      count(group().bytes, output);
      draft_.result.keys.push_back({last.key, last.name, layer(), output, draft_.result.launches.size(),
                                    static_cast<int>(order_) - 1, draft_.now});
    }
    if (surveying()) {
      surveyed_.back().writes_tensor = true;
      surveyed_.back().type = output.type;
    }
    std::vector<stored_key>& keys = draft_.result.keys;
    const std::size_t before = keys.size();
    const bool is_stored = route().runs != routed_op::place::dropped;
    const tensor edited = edits_.apply(*this, last.key, layer(), output);
    if (keys.size() > before) {
      if (is_stored) keys[before - 1].name = "unedited";
      keys.back().name = last.key;
    }
    return edited;
  }

 private:
  [[nodiscard]] bool surveying() const { return routes_.empty(); }
  [[nodiscard]] int layer() const { return depth_ > 0 ? layer_ : -1; }
  [[nodiscard]] const routed_op& route() const {
    return surveying() ? surveyed_.back() : routes_[order_ - 1];
  }
  [[nodiscard]] lowered_group& group() const { return draft_.result.stages.back().back(); }

  static void count(traffic& bytes, const tensor& values) {
    (values.rows == row_kind::tokens ? bytes.each_token : bytes.each_output) +=
        values.width * size_of(values.type);
  }

  void add(std::string_view name, row_kind rows, bound_kernel kernel) {
    group().kernels.push_back(name);
    draft_.result.launches.push_back({std::move(kernel), rows, draft_.on_twin});
  }

  void open_group() {
    ++draft_.now;
    draft_.bytes = {};
    if (!std::exchange(stage_open_, true)) draft_.result.stages.emplace_back();
    draft_.result.stages.back().emplace_back();
  }

  /// Marks what a rank holds of an output, or makes that whole: a transfer starts, the plan yields, and it
  /// finishes.
  [[gnu::cold]] tensor share_out(tensor output) {
    const auto [held, is_summand, gathered_width] = draft_.output;
    const int ranks = rules_.share.tensor_ranks;
    output.share = held;
    output.ranks = static_cast<std::int16_t>(held == row_share::whole ? 1 : ranks);
    if (!is_summand && gathered_width == 0) return output;
    transfer moved{is_summand ? transfer::kind::sum : transfer::kind::gather, output, output};
    if (!is_summand) {
      moved.whole = access().allocate(gathered_width, output.rows, output.type);
      if (draft_.own.memory.device().on_gpu)
        moved.scratch = access().allocate(ranks * output.width, output.rows, output.type).data;
    }
    if (surveying()) surveyed_.back().is_summed = is_summand;
    if (draft_.elsewhere) return moved.whole;
    exchange* const peers = rules_.share.peers.get();
    add("start_transfer", output.rows, [peers, moved](const any_step& on) { peers->start(moved, on); });
    draft_.result.yields.push_back(draft_.result.launches.size());
    add("finish_transfer", output.rows, [peers, moved](const any_step& on) { peers->finish(moved, on); });
    return moved.whole;
  }

  /// A pipeline is cut at the yield after a layer.
  [[gnu::cold]] void end_layer() {
    const model_share& share = rules_.share;
    const int next = layer_ + 1;
    const bool enters = next == share.first_layer(share.stage, rules_.layers);
    const bool leaves = next == share.first_layer(share.stage + 1, rules_.layers) && next < rules_.layers;
    if (enters) draft_.elsewhere.reset();
    if (draft_.elsewhere) return;
    open_group();
    group().name = "pipeline";
    add("pipeline", row_kind::tokens, cuts_.after_layer(*share.peers, draft_.now, enters, leaves));
    if (leaves) leave_stage();
  }

  void leave_stage() { draft_.elsewhere = draft_.own.memory.with(draft_.own.memory.limits()); }

  /// Keeps an input alive, and notes whose it is.
  void read(const tensor& input) {
    int& last = draft_.own.buffers[input.buffer].last;
    last = std::max(last, draft_.now);
    count(draft_.bytes, input);
    std::vector<stored_key>& keys = draft_.result.keys;
    const auto source = std::find_if(
        keys.rbegin(), keys.rend(), [&](const stored_key& key) { return key.values.buffer == input.buffer; });
    if (source == keys.rend()) return;
    source->readers.push_back(draft_.now);
    if (surveying()) surveyed_.back().sources.push_back(source->order);
  }

  void move_to_twin(const op_view& op) {
    require(op.is_plain, "{} cannot run as its native twin: only tensors can be copied", op.name);
    if (op.inputs[0] != nullptr) draft_.first_input = *op.inputs[0];
    group().on_host = true;
    draft_.on_twin = true;
    draft_.device = draft_.twin.memory.device();
  }

  tensor bring_back(const tensor& computed) {
    draft_.on_twin = false;
    const tensor stored = access().allocate(computed.width, computed.rows, route().type);
    add("from_host", stored.rows, [stored, computed](const any_step& on) {
      on.link->from_host(computed.row<float>(0), on.batch->rows_of(stored), stored);
    });
    return stored;
  }

  detail::plan_draft draft_;
  const routing& rules_;
  std::span<const routed_op> routes_;
  detail::edit_sites edits_;
  detail::pipeline_cuts cuts_;
  std::vector<routed_op> surveyed_;
  std::size_t order_ = 0;  ///< How many operations have begun.
  int layer_ = -1;
  int depth_ = 0;
  bool stage_open_ = false;
};

}  // namespace stagecraft
