#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/dispatch/op_choices.hpp"
#include "stagecraft/dispatch/resources.hpp"
#include "stagecraft/kernels/common/logit_rules.hpp"

namespace stagecraft {

/// The new tokens of one sequence in one step.
struct chunk {
  std::span<const token_id> ids;  ///< Any may be `sampled_at(row)`.
  int start = 0;                  ///< The first one's position; the cache holds those before it.
  std::span<const int> pages;     ///< The sequence's pages, at least up to its last new token.
  int outputs = 1;                ///< How many of the last tokens get their successor predicted.
  sampling_settings sampling = {};
  /// Successors to score for the first outputs, which then take no sampling or rules.
  std::span<const token_id> targets = {};
  /// How long the sequence may grow. It picks rotary scaling that depends on length, so keep it fixed.
  int planned_length = 0;
  int logprobs = -1;        ///< From 0 up, drawn tokens are scored, and this many likeliest are listed.
  int target_logprobs = 0;  ///< How many are listed beside each target.
  /// For the last output, in host memory. Its `output` is ignored, and of `prompt` only the size is read.
  logit_rules rules = {};
  /// Whether `model::draw` gives `rules.allowed`. Only for a model that queues more than one step.
  bool late_mask = false;
  /// How many of the last ids are guesses. As many outputs before the last take its `rules` too.
  int guesses = 0;
};

/// The values that one operation wrote to a key.
struct tapped_key {
  std::string key;
  std::string op;
  int layer = -1;  ///< -1 outside the layers.
  int width = 0;
  std::vector<float> values;  ///< [positions][width]
  int order = 0;              ///< The operation's place among all the model's, on any back end.
  std::string group = {};     ///< The operations that it was fused with, joined by "+".
};

/// A key to read, in some layers or, if none is named, wherever it is written.
struct tap {
  /// Stands for every key that fusion leaves stored.
  static constexpr std::string_view stored_keys = "*";

  std::string key;
  std::vector<int> layers = {};
  /// For `model::trace`: another run's keys. Each takes the place of this run's, once that has been read.
  std::span<const tapped_key> overwrite = {};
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
  /// From this planned length up, sequences of different planned lengths get different keys.
  int special_length = std::numeric_limits<int>::max();
  registration ops = {};
  /// Whether a position may be run again with another token. An operation's state for each page forbids it.
  bool rewinds = true;
  std::vector<std::string_view> formats = {};  ///< Those that some of its matrices are in, sorted.
  /// Of a pipeline. With several, queued steps run side by side, and none takes an id that is `sampled_at`.
  int stages = 1;

  /// Whether a step may take a token that the one before is still drawing.
  [[nodiscard]] bool feeds_back() const { return queue_depth > 1 && stages == 1; }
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

  /// A step with late masks stops at its logits. Once the step before has been waited for, and before any
  /// other is submitted, this queues the rest, with a mask for each such chunk. Null allows every token.
  virtual void draw(std::span<const std::uint32_t* const> /*masks*/) {
    fail("this model takes no late masks");
  }

  /// Waits for the oldest step, and returns its outputs in the order of its chunks.
  virtual std::vector<output_result> wait() = 0;

  /// The likeliest tokens of an output of the step that `wait` last returned. Valid until the next `submit`.
  [[nodiscard]] virtual const token_logprob* top(int output) const = 0;

  /// Waits for the newest step, and returns the logits of `count` outputs as [count][vocab_size].
  virtual std::vector<float> logits(int first, int count) = 0;

  /// Queues a copy of one page of the cache over another.
  virtual void copy_page(int from, int to) = 0;

  /// Runs one chunk, all of whose tokens are outputs, while no step is queued. Returns its logits, and then
  /// the tapped keys in the order that they are written.
  virtual std::vector<tapped_key> trace(const chunk& part, std::span<const tap> taps) = 0;
};

}  // namespace stagecraft
