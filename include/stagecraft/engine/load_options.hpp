#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/buffer.hpp"
#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/formats.hpp"
#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/profiler.hpp"
#include "stagecraft/dispatch/instruction_set.hpp"
#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/dispatch/op_choices.hpp"
#include "stagecraft/engine/drafter.hpp"

namespace stagecraft {

enum class backend_choice : std::uint8_t { automatic, native, cpu, cuda };

/// It changes the speed, and no bit of any result. See docs/speculation.md.
struct speculation_options {
  static constexpr int most_guesses = 255;

  drafter_maker drafts = {};  ///< Such as `ngram_lookup()` or `draft_model(...)`. Without one it is off.
  int max_guesses = 7;        ///< For one sequence in one step.
  int max_step_tokens = 32;   ///< Guesses never make a step larger than this.
  double token_cost = 0.08;   ///< What one more token adds to a step of one, as a share of its time.
};

struct engine_options {
  bool prefix_caching = true;
  int max_requests = 65536;  ///< Waiting or running, counting each sample. `submit` refuses more.
  /// Whether the first request starts a thread that runs the steps. Without one, `step` and whoever waits for
  /// a result run them.
  bool background = true;
  speculation_options speculation = {};
};

/// It changes the results. Matrices that the checkpoint has quantised keep its codes. See
/// docs/quantisation.md.
struct quantize_options {
  const weight_format* weights =
      nullptr;  ///< Such as `format_of<int4_format>`. Without one, nothing is quantised.
  const weight_format* head = nullptr;  ///< By default the same, but `int8` in place of a narrower format.
  /// Whether products round their inputs to 8 bits too, where the processor is faster so: the CPU for integer
  /// weights, and Hopper for FP8. By default only the CPU does, for matrices that are quantised at load.
  std::optional<bool> inputs = {};
  bool fp8_cache = false;  ///< Keys and values are rounded to FP8, and take half the memory. Not on `cpu`.

  [[nodiscard]] const weight_format* format_for(bool is_head) const {
    if (is_head && head != nullptr) return head;
    return is_head && weights != nullptr && weights->bits < 8 ? format_of<int8_format> : weights;
  }
};

/// How a model is loaded. A size of 0 leaves it to the library.
struct load_options {
  backend_choice backend = backend_choice::automatic;  ///< The GPU if one is built and usable.
  /// By default the checkpoint's, but the GPU runs fp32 in bf16, and `native` runs everything in fp32.
  std::optional<element_type> type = {};

  int max_context = 0;  ///< Prompt and output together. By default the model's, or what the cache holds.
  /// By default one whole context or 512 tokens for each sequence, within half of the free memory. With a
  /// `memory_limit`, as much as fits and the other limits can use.
  int cache_tokens = 0;
  int max_sequences = 256;      ///< That run in one step.
  int max_batch_tokens = 2048;  ///< That run in one step.

  int device = 0;
  void* stream = nullptr;  ///< A `cudaStream_t` that outlives the model. By default it makes its own.
  allocator memory = {};   ///< Of the back end's memory.
  int threads = 0;         ///< By default one for each processor that the caller may use.
  std::optional<instruction_set> instructions = {};  ///< Of `cpu`. By default the processor's best.

  bool eager = false;  ///< Launch kernels one by one, not as CUDA graphs.
  bool fuse = true;    ///< Turning it off changes the speed, and no bit of any result.
  bool load_tokenizer = true;
  std::string adapter = {};  ///< The folder of a PEFT LoRA adapter to merge into the weights.
  observer events = {};
  profiler* ranges = nullptr;  ///< Gets a range for each stage and group, and implies `eager`.

  std::size_t memory_limit = 0;  ///< In bytes, for all that `memory_need` counts.
  engine_options engine = {};
  /// Keys that fusion must not hide. `forward` names the few that it cannot reach otherwise.
  std::vector<std::string> taps = {};

  op_choices ops = {};                 ///< Which implementation each operation runs.
  std::vector<model_edit> edits = {};  ///< From `insert_ops` and `replace_ops`, applied in order.
  /// Tensors beside the checkpoint's, or in place of them. The last source that has a name gives it.
  std::vector<std::shared_ptr<const tensor_source>> extra_weights = {};

  quantize_options quantize = {};
  /// Whether the GPU holds bf16 matrices as `packed_format`, which changes no bit of any result. By default
  /// it does for a large head, and for all large ones if `max_batch_tokens` allows no step that would be
  /// slower.
  std::optional<bool> pack_weights = {};

  model_share share = {};  ///< `load_parallel` sets it.
};

}  // namespace stagecraft
