#pragma once

#include <concepts>
#include <cstddef>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "stagecraft/dispatch/resources.hpp"
#include "stagecraft/kernels/common/op_data.hpp"
#include "stagecraft/ops/element_wise.hpp"

namespace stagecraft {

/// What a custom operation needs beside its inputs.
struct op_needs {
  int output_width = 0;  ///< By default its first input's.
  std::vector<table_request> tables = {};
  int state_floats = 0;  ///< For each sequence.
};

/// Whether `Forms` has a form for a tag, or for one that it derives from.
template <class Forms, class Backend>
concept has_form = std::invocable<const Forms&, Backend, const op_data&>;

template <class Forms>
struct custom_call {
  static constexpr std::string_view kernel_name = Forms::name.view();
  static constexpr bool host_only = !has_form<Forms, cuda>;
  static constexpr bool carries_twin = true;

  Forms forms;
  op_data data;
  tensor output;

  template <class Backend>
  void run(Backend backend, const batch_view& batch, void* stream = nullptr) const {
    op_data bound = data;
    bound.batch = batch;
    bound.stream = stream;
    forms(backend, bound);
  }
};

template <std::derived_from<backend_tag> Backend, has_form<Backend> Forms>
auto kernel_for(Backend /*backend*/, const custom_call<Forms>& /*call*/)
  requires(!Backend::on_gpu)
{
  return [](const custom_call<Forms>& call, const batch_view& batch) { call.run(Backend{}, batch); };
}

template <std::derived_from<cuda> Backend, has_form<Backend> Forms>
auto kernel_for(Backend /*backend*/, const custom_call<Forms>& /*call*/) {
  return [](const custom_call<Forms>& call, const typename Backend::step& on) {
    // The form's kernels know nothing of chained launches.
    on.queue->break_chain();
    call.run(Backend{}, on.batch, on.queue->stream());
    on.queue->check_launches(custom_call<Forms>::kernel_name);
  };
}

namespace detail {

template <class Forms>
constexpr role portable_role() {
  if constexpr (std::is_invocable_r_v<float, const Forms&, float>) return role::element_wise;
  return std::is_invocable_r_v<float, const Forms&, float, float> ? role::pair_wise : role::alone;
}

}  // namespace detail

/// An operation of a user's. `Forms` has a `fixed_string name`, may have `op_needs needs(int width)`, and has
///   void operator()(Tag, const op_data&)     for any back ends; that of `native` gets fp32 on the host
///   float operator()(float) or (float, float)   or this portable form, as `element_wise` or `pair_wise` take
/// A back end runs its own form, else the portable one, else that of `native` on copies. Compile mode prefers
/// the portable form: always or, if `Forms::swaps_only_at_one_token`, in steps of one token.
template <fixed_string In, fixed_string Out, class Forms, fixed_string... MoreInputs>
class custom : public tensor_op<Forms::name, detail::portable_role<Forms>(), Out, In, MoreInputs...> {
  static constexpr bool is_portable = detail::portable_role<Forms>() != role::alone;
  using portable = std::conditional_t<detail::portable_role<Forms>() == role::pair_wise,
                                      pair_wise<In, Out, Forms>, element_wise<In, Out, Forms>>;

  static_assert(is_portable || has_form<Forms, native>,
                "stagecraft: a custom operation needs void operator()(native, const op_data&) const");
  static_assert(sizeof...(MoreInputs) < (is_portable ? 1 : op_data::most_inputs),
                "stagecraft: a custom operation takes up to four keys, and a portable one takes one");

 public:
  explicit custom(Forms forms = {}) : forms_(std::move(forms)) {}

  [[nodiscard]] bool stands_alone(const auto& plan) const {
    const bool swaps = plan.compile_mode() &&
                       (!requires { requires Forms::swaps_only_at_one_token; } || plan.kind().one_token);
    return !is_portable || (!swaps && plan.template has_own_kernel<custom_call<Forms>>());
  }

  template <class Plan>
  tensor lower(Plan& plan, const tensor& input, const std::same_as<tensor> auto&... more) const {
    if constexpr (!is_portable) {
      return launch(plan, {input, more...});
    } else {
      if constexpr (Plan::template may_launch<custom_call<Forms>>) {
        if (stands_alone(plan)) return launch(plan, {input});
      }
      return portable(forms_).lower(plan, input);
    }
  }

  auto join(const auto& tail, const tensor* input) const { return portable(forms_).join(tail, input); }

 private:
  tensor launch(auto& plan, const std::vector<tensor>& inputs) const {
    constexpr std::string_view op = Forms::name.view();
    const tensor& input = inputs.front();
    op_needs needs;
    if constexpr (requires { forms_.needs(input.width); }) needs = forms_.needs(input.width);
    require(needs.output_width >= 0 && needs.state_floats >= 0 && needs.tables.size() <= op_data::most_tables,
            "{}: its sizes must not be negative, and it may have {} tables", op, op_data::most_tables);
    op_data data;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      require(inputs[i].rows == input.rows, "{}: its inputs must have the same rows", op);
      data.inputs[i] = inputs[i];
    }
    for (std::size_t i = 0; i < needs.tables.size(); ++i) data.tables[i] = plan.table(needs.tables[i]);
    if (needs.state_floats > 0) {
      require(input.rows == row_kind::tokens, "{}: to keep state, it needs a row for every token", op);
      data.state_stride = round_up(needs.state_floats, 4);
      data.states = static_cast<float*>(plan.for_each_page(sizeof(float) * data.state_stride));
    }
    const int usual_width = detail::portable_role<Forms>() == role::pair_wise ? input.width / 2 : input.width;
    data.output =
        plan.allocate(needs.output_width > 0 ? needs.output_width : usual_width, input.rows, input.type);
    plan.launch(custom_call<Forms>{forms_, data, data.output});
    return data.output;
  }

  Forms forms_;
};

}  // namespace stagecraft
