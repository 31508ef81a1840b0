#pragma once

#include <cstddef>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/weight.hpp"

namespace stagecraft {

/// What planning needs to know of a back end on one device.
struct target {
  element_type type = element_type::f32;  ///< Of weights, activations and the cache.
  int tile_rows = 1;                      ///< A matrix is padded to whole tiles.
  int tile_columns = 1;
  int head_multiple = 1;  ///< A head in the cache is padded to a multiple of this.
  bool fuse = false;
  int few_tokens = 0;         ///< Up to this many tokens, a linear streams its weights once.
  int widest_fused_norm = 0;  ///< The widest norm that such a linear has room for.
  bool on_gpu = false;
  /// The size of a coded matrix. Null if the back end keeps no codes, but the values that they stand for.
  std::size_t (*coded_bytes)(const weight_view&) = nullptr;
  int most_packed_tokens = 0;  ///< In steps of up to this many, a large matrix is faster as `packed_format`.
  bool has_fp8_cache = false;
  bool fp8_cache = false;  ///< The options ask for it.
};

/// A kind of batch that gets a plan of its own.
struct regime {
  bool few_tokens = false;
  bool one_token_each = false;  ///< Each sequence has one new token, and each token an output.
  bool one_token = false;       ///< Only compile mode plans for this apart.

  static constexpr int count = 5;

  static regime single() { return {true, true, true}; }
  static regime at(int index) { return index == 4 ? single() : regime{(index & 1) != 0, (index & 2) != 0}; }
  static regime of(const batch_shape& batch, const target& device) {
    return {batch.tokens <= device.few_tokens,
            batch.tokens == batch.sequences && batch.tokens == batch.outputs};
  }
  [[nodiscard]] int index() const { return one_token ? 4 : (few_tokens ? 1 : 0) + (one_token_each ? 2 : 0); }
};

}  // namespace stagecraft
