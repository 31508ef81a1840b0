#pragma once

#include <vector>

namespace stagecraft {

/// A rank's place in a job. A stage's tensor ranks are consecutive, so a pipeline strides by their number.
struct rank_grid {
  int rank = 0;
  int tensor_ranks = 1;
  int stages = 1;

  [[nodiscard]] int tensor_rank() const { return rank % tensor_ranks; }
  [[nodiscard]] int stage() const { return rank / tensor_ranks; }
  [[nodiscard]] int first_of(int of_stage) const { return of_stage * tensor_ranks; }
  [[nodiscard]] int previous() const { return rank - tensor_ranks; }
  [[nodiscard]] int next() const { return rank + tensor_ranks; }
  /// The one that reports a step's results.
  [[nodiscard]] int reporter() const { return first_of(stages - 1); }

  /// The other ranks of its stage.
  [[nodiscard]] std::vector<int> tensor_peers() const {
    std::vector<int> peers;
    for (int other = first_of(stage()); other < first_of(stage() + 1); ++other) {
      if (other != rank) peers.push_back(other);
    }
    return peers;
  }
};

}  // namespace stagecraft
