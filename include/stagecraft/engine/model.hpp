#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/dispatch/resources.hpp"

namespace stagecraft {

/// The new tokens of one sequence in one step.
struct chunk {
  std::span<const token_id> ids;  ///< Any may be `sampled_at(row)`.
  int start = 0;                  ///< The first one's position; the cache holds those before it.
  std::span<const int> pages;     ///< The sequence's pages, at least up to its last new token.
  int outputs = 1;                ///< How many of the last tokens get their successor predicted.
  sampling_settings sampling = {};
  std::span<const token_id> targets = {};  ///< Empty, or for each output a successor to score.
  /// How long the sequence may grow. It picks rotary scaling that depends on length, so keep it fixed.
  int planned_length = 0;
};

struct model_info {
  std::string_view family;
  std::string_view backend;
  element_type type = element_type::f32;
  int vocab_size = 0;
  int max_context = 0;
  batch_limits limits = {};
  memory_need memory = {};
  int queue_depth = 1;  ///< How many steps may be submitted and not yet waited for.
};

/// A loaded model of any family on any back end. One thread at a time may use it.
class model {
 public:
  model() = default;
  model(const model&) = delete;
  model& operator=(const model&) = delete;
  virtual ~model() = default;

  [[nodiscard]] virtual const model_info& info() const = 0;

  /// Queues one step. Throws, and queues nothing, if the chunks pass a limit.
  virtual void submit(std::span<const chunk> chunks) = 0;

  /// Waits for the oldest step, and returns its outputs in the order of its chunks.
  virtual std::vector<output_result> wait() = 0;

  /// Waits for the newest step, and returns its logits as [outputs][vocab_size].
  virtual std::vector<float> logits() = 0;
};

}  // namespace stagecraft
