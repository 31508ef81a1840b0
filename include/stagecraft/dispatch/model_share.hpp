#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string_view>

#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/core/weight.hpp"
#include "stagecraft/dispatch/bound_kernel.hpp"

namespace stagecraft {

/// One tensor's way between ranks.
struct transfer {
  enum class kind : std::uint8_t {
    sum,      ///< Over the tensor ranks, in place.
    gather,   ///< Their rows side by side, cut to the width of `whole`.
    send,     ///< To the next pipeline stage,
    receive,  ///< and from the one before.
  };

  kind what;
  tensor values;
  tensor whole = {};
  void* scratch = nullptr;  ///< On a GPU, room for every rank's `values` of a gather.
};

/// Carries a plan's tensors between ranks. Transfers finish in the order that they start.
class exchange {
 public:
  exchange() = default;
  exchange(const exchange&) = delete;
  exchange& operator=(const exchange&) = delete;
  virtual ~exchange() = default;

  virtual void start(const transfer& moved, const any_step& on) = 0;
  virtual void finish(const transfer& moved, const any_step& on) = 0;
  /// A layer has run.
  virtual void note_progress() {}
  /// Ends every transfer, even one that another thread waits for.
  virtual void abandon() noexcept {}
};

/// The heads that each of `ranks` holds.
inline head_shape heads_of_rank(const head_shape& all, int ranks) {
  return {all.heads / ranks, std::max(all.kv_heads / ranks, 1), all.head_size};
}

/// The part of a model that one rank holds. By default, all of it.
struct model_share {
  std::shared_ptr<exchange> peers = {};
  int tensor_rank = 0;
  int tensor_ranks = 1;
  int stage = 0;
  int stages = 1;
  bool whole_experts = false;  ///< A rank holds some of the experts, and not a slice of each.
  bool overlaps = false;       ///< A step runs as two halves, each while the other's transfers do.

  /// A lone rank does, so that one device can try a transport.
  [[nodiscard]] bool splits_tensors() const { return peers && (tensor_ranks > 1 || stages == 1); }
  /// The most parts that a step runs as.
  [[nodiscard]] int step_parts() const { return overlaps ? 2 : 1; }
  /// At least in part. Only rank 0 has the biases that are added after a sum.
  [[nodiscard]] bool reads_every_tensor() const { return tensor_rank == 0 && stages == 1 && !whole_experts; }

  /// This rank's part of `count` things, which `owner` has as `what`.
  [[nodiscard]] row_range slice(int count, std::string_view owner, std::string_view what) const {
    require(count % tensor_ranks == 0, "{} has {} {}, which do not divide among {} tensor ranks", owner,
            count, what, tensor_ranks);
    return {count / tensor_ranks * tensor_rank, count / tensor_ranks};
  }

  /// Each rank's rows of a table with one for each token, padding included.
  [[nodiscard]] int vocabulary_rows(int size) const {
    return round_up(ceil_div(round_up(size, 64), tensor_ranks), 8);
  }

  /// Those that are not padding. There may be none.
  [[nodiscard]] row_range vocabulary(int size) const {
    const int first = std::min(size, vocabulary_rows(size) * tensor_rank);
    return {first, std::min(vocabulary_rows(size), size - first)};
  }

  /// Earlier stages take what is left over, since the last has the head too.
  [[nodiscard]] int first_layer(int of_stage, int layers) const {
    return ceil_div(of_stage * layers, stages);
  }
};

}  // namespace stagecraft
