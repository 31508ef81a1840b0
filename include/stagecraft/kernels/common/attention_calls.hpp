#pragma once

#include <cmath>
#include <string_view>

#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/core/tensor.hpp"
#include "stagecraft/kernels/common/attention_variants.hpp"
#include "stagecraft/kernels/common/rotation.hpp"

namespace stagecraft {

/// What is done to each query and key head, in order: an RMSNorm, then a rotation. Either may be left out.
struct head_transform {
  const void* query_norm = nullptr;  ///< [head_size], in the heads' element type.
  const void* key_norm = nullptr;
  float epsilon = 0;
  rotation rotary = {};
  float weight_offset = 0;  ///< Added to each weight of the norms, in fp32.
};

/// Transforms rows of queries, keys and values into `output`, and appends the keys and values to `cache`, if
/// there is one. `output` may be `input`. On the GPU it may also be only as wide as the queries.
struct heads_call {
  static constexpr std::string_view kernel_name = "heads";
  tensor input = {};
  head_shape shape = {};
  head_transform transform = {};
  kv_cache_view cache = {};
  tensor output = {};
};

/// Causal attention of the queries that start each row of `input`, over a cache that holds their own keys
/// too.
template <class Variant = causal>
struct attention_call {
  static constexpr std::string_view kernel_name = "attention";
  tensor input = {};
  head_shape shape = {};
  kv_cache_view cache = {};
  tensor output = {};
  Variant variant = {};
  float scale = 0;  ///< Of the scores; 0 means head_size ^ -0.5.

  // For the GPU; `gpu_layout` gives the sizes.
  float* partials = nullptr;
  unsigned* counters = nullptr;  ///< Zero before and after.
  /// Whether a query gets the same bits in prefill as in decode. Prefill is faster without.
  bool invariant = true;

  [[nodiscard]] float score_scale() const {
    return scale != 0 ? scale : 1 / std::sqrt(static_cast<float>(shape.head_size));
  }
};

/// A `heads_call` and an `attention_call` in one, for one new token in each sequence or, on `cpu`, for any
/// batch. `input` has the untransformed queries, keys and values.
template <class Variant = causal>
struct decode_attention_call : attention_call<Variant> {
  static constexpr std::string_view kernel_name = "decode_attention";
  head_transform transform = {};
};

inline void require_head_ratio(std::string_view op, const head_shape& shape) {
  require(shape.heads > 0 && shape.kv_heads > 0 && shape.heads % shape.kv_heads == 0,
          "{}: {} query heads and {} KV heads; any whole ratio works, but this is none", op, shape.heads,
          shape.kv_heads);
}

}  // namespace stagecraft
