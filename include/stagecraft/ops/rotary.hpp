#pragma once

#include "stagecraft/kernels/common/rotation.hpp"
#include "stagecraft/ops/head_wise.hpp"

namespace stagecraft {

struct rotary_settings {
  head_shape shape;
  double theta = 10000;
  rotary_scaling scaling = {};
  int width = 0;  ///< How many of a head's elements turn; 0 means all.
  bool interleaved = false;

  [[nodiscard]] rotation_table table() const {
    require(width <= shape.head_size, "rotary: {} elements turn, but head_dim is {}", width, shape.head_size);
    return {width > 0 ? width : shape.head_size, theta, scaling, interleaved};
  }
};

/// Rotates each query and key head by its token's position.
template <fixed_string In, fixed_string Out>
class rotary : public tensor_op<"rotary", role::head_rotation, Out, In> {
 public:
  explicit rotary(const rotary_settings& settings) : shape_(settings.shape), table_(settings.table()) {}

  tensor lower(auto& plan, const tensor& input) const { return detail::lower_head_wise(plan, input, *this); }

  void join(auto& plan, heads_call& call) const {
    detail::agree_on_heads("rotary", call, shape_);
    call.transform.rotary = table_.view(plan.constant(table_.frequencies()));
    if (const int longest = call.transform.rotary.longest_short; longest > 0)
      plan.differ_from_length(longest + 1);
  }

 private:
  head_shape shape_;
  rotation_table table_;
};

}  // namespace stagecraft
