#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/sampling.hpp"
#include "stagecraft/core/tensor.hpp"

namespace stagecraft {

inline constexpr token_id no_token = -1;

/// Stands, among a batch's ids, for the token that output `row` of the step before it samples. With it the
/// host can queue a step without waiting for the last.
STAGECRAFT_HOST_DEVICE constexpr token_id sampled_at(int row) { return -1 - row; }

/// The longest list of likeliest tokens that an output can have.
inline constexpr int most_top_logprobs = 64;

/// A token whose successor is predicted.
struct output_request {
  sampling_settings sampling;
  int token = 0;               ///< Its index in the batch.
  token_id target = no_token;  ///< A successor to score instead of the drawn one.
  int logprobs = -1;           ///< From 0 up, the successor is scored, and this many likeliest are listed.
};

struct output_result {
  token_id token = no_token;  ///< `no_token` if the model gave NaN or infinity, or nothing may be drawn.
  float logprob = 0;
};

/// `no_token` comes with minus infinity.
struct token_logprob {
  token_id token = no_token;
  float logprob = -INFINITY;

  friend bool operator==(const token_logprob&, const token_logprob&) = default;
};

struct logit_rules;

/// The most that one step, and the cache, may hold.
struct batch_limits {
  int tokens = 0;
  int sequences = 0;
  int outputs = 0;
  int pages = 0;
  int page_tokens = 0;
  int shared_pages = 0;    ///< How many more entries than `pages` a step's page tables may have together.
  int scored = INT32_MAX;  ///< Once a step has this many outputs, the engine gives each prompt only one.

  [[nodiscard]] int table_entries() const { return pages + shared_pages; }
};

/// What the host knows of a batch, and picks kernels and grids by.
struct batch_shape {
  int tokens = 0;
  int sequences = 0;
  int outputs = 0;
  int longest_chunk = 0;    ///< The most new tokens of one sequence.
  int longest_context = 0;  ///< A hint for dividing work; results do not depend on it.
  bool has_logprobs = false;
  bool has_filters = false;  ///< Whether any output has top-k, top-p or min-p.
  bool has_rules = false;
  int late_masks = 0;  ///< Of allowed tokens, which arrive while the step runs.

  [[nodiscard]] int rows_of(const tensor& values) const {
    return values.rows == row_kind::tokens ? tokens : outputs;
  }
};

/// A ragged batch: runs of new tokens from several sequences, end to end. The arrays are in the back end's
/// memory, and all but the last three stay unchanged through a step.
struct batch_view : batch_shape {
  const output_request* requests = nullptr;  ///< [outputs]
  const token_id* ids = nullptr;             ///< [tokens]
  const int* positions = nullptr;            ///< [tokens]
  const int* sequence_of = nullptr;          ///< [tokens]
  const int* first_token = nullptr;          ///< [sequences + 1]
  const int* first_page = nullptr;           ///< [sequences], where each page table starts in `pages`
  const int* pages = nullptr;
  /// [sequences]: how long each will grow, for rotary scaling that depends on length. Null or 0 means as
  /// long as it is now.
  const int* planned_lengths = nullptr;
  /// [outputs], if `has_rules`. Of their `prompt` and `output` only the sizes are set; see `past_token`.
  /// Only the `sample` operation may read their masks.
  const logit_rules* rules = nullptr;
  const token_id* history = nullptr;  ///< [page][page_tokens]: the tokens whose keys the cache holds.
  int page_tokens = 0;
  int first_output = 0;         ///< Of the second half of a step, in the whole. The next three start there.
  token_id* sampled = nullptr;  ///< Read at the start of a step, and rewritten at its end.
  output_result* results = nullptr;  ///< [outputs], readable by the host
  token_logprob* top = nullptr;      ///< [outputs][most_top_logprobs], likewise

  [[nodiscard]] STAGECRAFT_HOST_DEVICE token_id id(int token) const {
    return ids[token] >= 0 ? ids[token] : sampled[sampled_at(ids[token]) - first_output];
  }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE const int* pages_of(int sequence) const {
    return pages + first_page[sequence];
  }

  /// A token of the sequence that an output belongs to, up to the output's own.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE token_id past_token(int output, int position) const {
    const std::int64_t page = pages_of(sequence_of[requests[output].token])[position / page_tokens];
    return history[(page * page_tokens) + (position % page_tokens)];
  }

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int planned_length(int sequence) const {
    if (planned_lengths != nullptr && planned_lengths[sequence] > 0) return planned_lengths[sequence];
    return positions[first_token[sequence + 1] - 1] + 1;
  }

  STAGECRAFT_HOST_DEVICE void publish(int output, token_id token) const {
    sampled[output] = token == no_token ? 0 : token;  // A step that is already queued looks this id up.
    results[output].token = token;
  }
};

}  // namespace stagecraft
