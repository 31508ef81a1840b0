#pragma once

#include <utility>

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/kernels/cpu/rows.hpp"
#ifdef __CUDACC__
#include "stagecraft/kernels/cuda/rows.cuh"
#endif

namespace stagecraft {

/// Looks each token up in the table `weight` [rows, width]: by its id or, if `ByPosition`, by its position.
template <fixed_string Tokens, fixed_string Out, bool ByPosition = false>
class embedding : public model_op<"embedding", role::alone, key<Out, tensor>, key<Tokens, token_ids>> {
 public:
  embedding(weights w, int rows, int width) : weights_(std::move(w)), rows_(rows), width_(width) {}

  tensor lower(auto& plan, token_ids /*tokens*/) const {
    const weight_view table =
        plan.weight({{{weights_["weight"].name(), rows_}}, width_, weight_layout::matrix});
    const tensor output = plan.allocate(width_, row_kind::tokens, plan.device().type);
    plan.launch(embedding_call{table, ByPosition, output});
    return output;
  }

 private:
  weights weights_;
  int rows_;
  int width_;
};

template <fixed_string Tokens, fixed_string Out>
using position_embedding = embedding<Tokens, Out, true>;

}  // namespace stagecraft
