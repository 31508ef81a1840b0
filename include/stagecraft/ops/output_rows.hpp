#pragma once

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/kernels/cpu/rows.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/rows.cuh"
#endif

namespace stagecraft {

/// Keeps the rows of the tokens whose successors are predicted, so that the head runs on those alone.
template <fixed_string In, fixed_string Out>
struct output_rows : tensor_op<"output_rows", role::alone, Out, In> {
  tensor lower(auto& plan, tensor input) const {
    require(input.rows == row_kind::tokens, "output_rows: \"{}\" already holds only those rows", In.view());
    if (plan.kind().one_token_each) {
      input.rows = row_kind::outputs;
      return input;
    }
    const tensor output = plan.allocate(input.width, row_kind::outputs, input.type);
    plan.launch(gather_call{input, output});
    return output;
  }
};

}  // namespace stagecraft
