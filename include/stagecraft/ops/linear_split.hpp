#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "stagecraft/dispatch/plan_access.hpp"

namespace stagecraft {

/// How a linear divides among tensor ranks. On one device it changes nothing. See docs/parallel.md.
struct linear_split {
  enum class kind : std::uint8_t {
    none,        ///< Each rank holds all of it.
    outputs,     ///< A slice of the outputs.
    halves,      ///< The same slice of each half of them, for a pair-wise operation.
    heads,       ///< Some query heads of `shape`, with their key and value heads.
    inputs,      ///< The columns that meet a rank's slice of the input. The products are summed.
    vocabulary,  ///< A slice of the outputs, which are then gathered.
  };

  kind by = kind::none;
  head_shape shape = {};

  [[nodiscard]] bool ends_in_transfer() const { return by == kind::inputs || by == kind::vocabulary; }
};

inline constexpr linear_split by_outputs{linear_split::kind::outputs};
inline constexpr linear_split by_halves{linear_split::kind::halves};
inline constexpr linear_split by_inputs{linear_split::kind::inputs};
inline constexpr linear_split by_vocabulary{linear_split::kind::vocabulary};
constexpr linear_split by_heads(const head_shape& shape) { return {linear_split::kind::heads, shape}; }

namespace detail {

[[gnu::cold]] inline std::vector<row_range> rows_of_heads(const head_shape& all, int outputs,
                                                          const model_share& share, std::string_view name) {
  require(outputs == all.qkv_width(), "{} has {} outputs; the heads that it splits by need {}", name, outputs,
          all.qkv_width());
  const row_range queries = share.slice(all.heads, name, "attention heads");
  require(all.kv_heads % share.tensor_ranks == 0 || share.tensor_ranks % all.kv_heads == 0,
          "{} has {} KV heads, and there are {} tensor ranks; one number must divide the other", name,
          all.kv_heads, share.tensor_ranks);
  const int first_key = all.query_width() + (queries.first / all.group() * all.head_size);
  const int kv_width = heads_of_rank(all, share.tensor_ranks).kv_width();
  return {{queries.first * all.head_size, queries.count * all.head_size},
          {first_key, kv_width},
          {first_key + all.kv_width(), kv_width}};
}

/// Cuts stacked projections down to a rank's outputs.
[[gnu::cold]] inline void keep_outputs(std::vector<weight_part>& parts, const linear_split& split,
                                       const model_share& share) {
  using kind = linear_split::kind;
  const std::string_view name = parts.front().name;
  int outputs = 0;
  for (const weight_part& part : parts) outputs += part.rows;
  std::vector<row_range> kept;
  if (split.by == kind::heads) kept = rows_of_heads(split.shape, outputs, share, name);
  if (split.by == kind::outputs) kept = {share.slice(outputs, name, "outputs")};
  if (split.by == kind::halves) {
    const row_range first = share.slice(outputs / 2, name, "pairs of outputs");
    kept = {first, {first.first + (outputs / 2), first.count}};
  }
  if (split.by == kind::vocabulary) {
    require(parts.size() == 1, "{} splits by vocabulary, so it cannot be stacked with others", name);
    return parts.front().keep({share.vocabulary(outputs)}, share.vocabulary_rows(outputs));
  }
  int start = 0;
  for (weight_part& part : parts) {
    std::vector<row_range> own;
    for (const row_range& range : kept) {
      const row_range both = range.within({start, part.rows});
      if (both.count > 0) own.push_back({both.first - start, both.count});
    }
    start += part.rows;
    part.keep(own);
  }
}

/// Cuts a linear's weights down to a rank's share, and tells the plan what it then writes.
[[gnu::cold]] inline void split_linear(plan_access& plan, const linear_split& split, const tensor& input,
                                       weight_request& matrix, weight_request& bias) {
  using kind = linear_split::kind;
  const model_share& share = plan.share();
  if (input.share != row_share::whole) {
    require(split.by == kind::inputs && input.share == row_share::slice,
            "{} reads rows of which each tensor rank holds a part; it must split by_inputs, and they must be "
            "a slice",
            matrix.parts.front().name);
    matrix.keep_columns({input.width * share.tensor_rank, input.width}, input.width * share.tensor_ranks);
    if (share.tensor_rank > 0) bias.parts.clear();
    return plan.sum_over_ranks();
  }
  if (split.by == kind::none || split.by == kind::inputs) return;
  if (split.by == kind::vocabulary) plan.gather_over_ranks(matrix.rows());
  if (split.by == kind::heads) plan.writes_share(row_share::heads);
  if (split.by == kind::outputs || split.by == kind::halves) {
    const bool is_halved = split.by == kind::halves && matrix.layout != weight_layout::paired_matrix;
    plan.writes_share(is_halved ? row_share::halves : row_share::slice);
  }
  keep_outputs(matrix.parts, split, share);
  if (!bias.parts.empty()) keep_outputs(bias.parts, split, share);
}

}  // namespace detail

}  // namespace stagecraft
