#pragma once

#include "stagecraft/graph/diagnostics.hpp"  // First, so that few includes are listed above a fault.

#include <cstddef>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "stagecraft/api/catalogue.hpp"
#include "stagecraft/dispatch/planner.hpp"
#include "stagecraft/kernels/native/runtime.hpp"

namespace stagecraft::detail {

template <class... Links>
std::vector<std::string_view> names_of(type_list<Links...> /*links*/) {
  return {Links::name.view()...};
}

template <class... Links, std::size_t... Is>
auto name_tensors(type_list<Links...> /*links*/, std::span<const tensor> inputs,
                  std::index_sequence<Is...> /*all*/) {
  return values((key_name<Links::name>{} = inputs[Is])...);
}

template <class Planner, class MakeBlock>
model_edit make_edit(bool inserts, std::vector<int> layers, MakeBlock make_block) {
  using list = std::invoke_result_t<const MakeBlock&, int>;
  if constexpr (any_faulty<list>) {
    return {};
  } else {
    using inputs = block_inputs<list>;
    using outputs = block_outputs<list>;
    static_assert(program<list>::facts.is_block && count(inputs{}) > 0 && count(outputs{}) == 1,
                  "stagecraft: an edit is a block with at least one input, and one output");
    const auto lower_edit = [make_block = std::move(make_block)](plan_builder& builder, int layer,
                                                                 std::span<const tensor> found) {
      Planner plan(builder);
      return lower<fusion_rules>(make_block(layer),
                                 name_tensors(inputs{}, found, std::make_index_sequence<count(inputs{})>{}),
                                 plan)[key_name<type_at<0, outputs>::name>{}];
    };
    return {(inserts ? names_of(inputs{}) : names_of(outputs{})).front(), std::move(layers),
            names_of(inputs{}), lower_edit};
  }
}

}  // namespace stagecraft::detail

// Each of these gives an entry for `load_options::edits`. `make_block(layer)` gives a block whose inputs are
// keys that the layer has read or written by then. No layers means all of them, and -1 is outside them. The
// block is compiled for the library's back ends and for `Tags`; in a GPU model, one that nvcc did not compile
// runs on the host.
namespace STAGECRAFT_BUILD_NAMESPACE {

#ifdef __CUDACC__
template <class... Tags>
using edit_planner = planner<native, cpu, cuda, dry_run, Tags...>;
#else
template <class... Tags>
using edit_planner = planner<native, cpu, Tags...>;
#endif

/// Runs a block where its first input is written. The key's readers get the block's output instead.
template <class... Tags, class MakeBlock>
model_edit insert_ops(std::vector<int> layers, MakeBlock make_block) {
  return detail::make_edit<edit_planner<Tags...>>(true, std::move(layers), std::move(make_block));
}

/// Has a block write its output key. The operations that only served to make that key are dropped.
template <class... Tags, class MakeBlock>
model_edit replace_ops(std::vector<int> layers, MakeBlock make_block) {
  return detail::make_edit<edit_planner<Tags...>>(false, std::move(layers), std::move(make_block));
}

}  // namespace STAGECRAFT_BUILD_NAMESPACE
