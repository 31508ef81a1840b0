#pragma once

#include <utility>

#include "stagecraft/dispatch/model_op.hpp"
#include "stagecraft/dispatch/model_share.hpp"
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
    weight_request table{
        {{weights_["weight"].name(), rows_, {.skipped = skipped_}}}, width_, weight_layout::matrix};
    const model_share& share = plan.share();
    int first_id = 0;
    if (!ByPosition && share.splits_tensors()) {
      table.parts.front().keep({share.vocabulary(rows_)}, share.vocabulary_rows(rows_));
      first_id = share.vocabulary(rows_).first;
      plan.sum_over_ranks();
    }
    const tensor output = plan.allocate(width_, row_kind::tokens, plan.device().type);
    plan.launch(embedding_call{plan.weight(table, weight_use::lookup), ByPosition, output, first_id});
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
