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
  /// The checkpoint's table starts with `skipped` more rows.
  embedding(weights w, int rows, int width, int skipped = 0)
      : weights_(std::move(w)), rows_(rows), width_(width), skipped_(skipped) {}

  tensor lower(auto& plan, token_ids /*tokens*/) const {
    const weight_view table = plan.weight(
        {{{weights_["weight"].name(), rows_, {.skipped = skipped_}}}, width_, weight_layout::matrix},
        weight_use::lookup);
    const tensor output = plan.allocate(width_, row_kind::tokens, plan.device().type);
    plan.launch(embedding_call{table, ByPosition, output});
    return output;
  }

 private:
  weights weights_;
  int rows_;
  int width_;
  int skipped_;
};

template <fixed_string Tokens, fixed_string Out>
using position_embedding = embedding<Tokens, Out, true>;

}  // namespace stagecraft
