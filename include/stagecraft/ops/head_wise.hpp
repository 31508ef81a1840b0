#pragma once

#include <string_view>

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/kernels/cpu/heads.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/heads.cuh"
#endif

namespace stagecraft {

namespace detail {

/// Adds an operation's idea of the heads to a call, whose rows hold queries, then keys, then values.
inline void agree_on_heads(std::string_view op, heads_call& call, const head_shape& all) {
  require_head_ratio(op, all);
  const head_shape shape = heads_of_rank(all, call.input.ranks);
  require(call.input.width == shape.qkv_width(),
          "{}: the input width is {}; {} query and {} KV heads of {} need {}", op, call.input.width,
          shape.heads, shape.kv_heads, shape.head_size, shape.qkv_width());
  require(call.input.rows == row_kind::tokens, "{}: the input must have a row for every token", op);
  require(call.shape == head_shape{} || call.shape == shape, "{}: its heads differ from its neighbour's", op);
  call.shape = shape;
}

inline tensor launch_heads(auto& plan, heads_call call, int width) {
  call.output = plan.allocate(width, call.input.rows, call.input.type);
  plan.launch(call);
  return call.output;
}

/// Runs a head-wise operation as a kernel of its own.
tensor lower_head_wise(auto& plan, const tensor& input, const auto& op) {
  heads_call call{.input = input};
  op.join(plan, call);
  return launch_heads(plan, call, input.width);
}

}  // namespace detail

}  // namespace stagecraft
