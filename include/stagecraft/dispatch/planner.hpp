#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/dispatch/plan_builder.hpp"
#include "stagecraft/graph/fusion.hpp"

namespace stagecraft {

/// Lowers lists into a plan, with the kernels of whichever of `Backends` the plan is for. Operations ask it
/// for memory and give it launches.
template <class... Backends>
class planner : public plan_access {
 public:
  static constexpr bool fuses = (Backends::fuses || ...);

  explicit planner(plan_builder& builder) : plan_access(builder.access()), builder_(builder) {}

  /// Lowers a block from the key "tokens" to the key "next_tokens".
  template <class Block>
  void lower_model(const Block& list) {
    lower<fusion_rules>(list, values{"tokens"_key = token_ids{}}, *this);
  }

  template <class Call>
  static constexpr bool may_launch = ((has_kernel<Backends, Call> || Backends::falls_back_to_native) || ...);

  /// Whether the current operation's back end has a kernel for a call.
  template <class Call>
  [[nodiscard]] bool has_own_kernel() const {
    return own_binder<Call>() != nullptr ||
           (builder_.backend().step == step_of<native>() && twin_binder<Call>() != nullptr);
  }

  /// Adds the kernel for a call, which has a `kernel_name` and an `output` tensor.
  template <class Call>
  void launch(const Call& call) {
    static_assert(may_launch<Call>,
                  "stagecraft: this back end has no fallback, so the operation needs a form for it");
    builder_.launch({Call::kernel_name, typeid(Call), own_binder<Call>(), twin_binder<Call>()}, &call,
                    call.output.rows);
  }

  // What `lower` calls.

  void yield() { builder_.yield(); }
  void round(bool begins) { builder_.round(begins); }

  template <class Op>
  [[gnu::cold]] void alone(detail::member<Op> member) {
    const op_view view = view_of(member);
    const auto run = [&](const auto*... inputs) { return member.op.lower(*this, reach(*inputs)...); };
    typename Op::output_type output{};
    if (builder_.begin({&view, 1})) output = std::apply(run, member.op.inputs(member.state));
    finish(member, view, output);
  }

  template <class... Before, class Anchor, class... After>
  [[gnu::cold]] void fused(std::tuple<Before...> before, Anchor anchor, std::tuple<After...> after) {
    const auto each_alone = [&](const auto&... members) { (alone(members), ...); };
    if constexpr (fuses) {
      auto all = std::tuple_cat(before, std::tuple(anchor), after);
      const auto views = [&] {
        return std::apply([&](const auto&... members) { return std::array{view_of(members)...}; }, all);
      };
      const bool whole = builder_.can_fuse(views());
      if (!whole) std::apply(each_alone, before);
      const auto current = views();
      const auto members = std::span<const op_view>(current).subspan(whole ? 0 : sizeof...(Before));
      if (builder_.can_fuse(members)) {
        builder_.begin(members);
        auto call = anchor.op.describe(*this, *members.front().inputs.front());
        if (whole) std::apply([&](const auto&... early) { (early.op.join(*this, call), ...); }, before);
        return finish(std::get<sizeof...(Before) + sizeof...(After)>(all), members.back(),
                      anchor.op.emit(*this, join_after<0>(call, after)));
      }
    } else {
      std::apply(each_alone, before);
    }
    alone(anchor);
    std::apply(each_alone, after);
  }

 private:
  /// That of the last tag with the back end's name, or else of the first whose kernels it can run.
  template <class Call>
  [[nodiscard]] binder own_binder() const {
    const backend_facts running = builder_.backend();
    std::optional<binder> found;
    const auto consider = [&](const backend_facts& tag, binder its) {
      if (tag.step == running.step && (!found || tag.name == running.name)) found = its;
    };
    (consider(backend_facts::of<Backends>(), binder_for<Backends, Call>()), ...);
    return found.value_or(nullptr);
  }

  /// Whether a file has parsed the library's twins must change nothing, so only a call that `carries_twin`
  /// gets its own here.
  template <class Call>
  static binder twin_binder() {
    if constexpr (requires { Call::carries_twin; } || (std::is_base_of_v<native, Backends> || ...)) {
      return binder_for<native, Call>();
    } else {
      return nullptr;
    }
  }

  template <class Value>
  static constexpr bool is_plain = std::is_same_v<Value, tensor> || std::is_same_v<Value, token_ids>;

  static const tensor* as_tensor(const void* /*other*/) { return nullptr; }
  static const tensor* as_tensor(const tensor* input) { return input; }

  tensor reach(const tensor& input) { return builder_.input(input); }
  template <class Other>
  Other reach(const Other& input) {
    return input;
  }

  template <class Op>
  op_view view_of(const detail::member<Op>& member) {
    const auto describe = []<class... Inputs>(const Inputs*... inputs) -> op_view {
      return {debug_name<Op>(),
              Op::output_name,
              Op::input_names,
              {as_tensor(inputs)...},
              (is_plain<typename Op::output_type> && ... && is_plain<Inputs>),
              requires { requires Op::takes_shares; } ? role::element_wise : fusion_rules::role_of<Op>()};
    };
    op_view view = std::apply(describe, Op::inputs(member.state));
    if constexpr (requires { member.op.stands_alone(*this); })
      view.stands_alone = member.op.stands_alone(*this);
    return view;
  }

  template <class Op, class Output>
  void finish(detail::member<Op>& member, const op_view& view, const Output& output) {
    if constexpr (std::is_same_v<Output, tensor>) {
      member.op.set_output(member.state, builder_.end(view, output));
    } else {
      builder_.end();
      member.op.set_output(member.state, output);
    }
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

  plan_builder& builder_;
};

}  // namespace stagecraft
