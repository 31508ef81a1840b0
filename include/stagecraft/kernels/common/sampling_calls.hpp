#pragma once

#include <cstdint>
#include <string_view>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/core/sampling.hpp"
#include "stagecraft/core/tensor.hpp"
#include "stagecraft/kernels/common/logit_rules.hpp"
#include "stagecraft/kernels/common/sampling_math.hpp"

/// The arguments of the sampler, as every back end takes them.
namespace stagecraft {

/// Rows of logits in the back end's memory, at any alignment.
template <class T>
struct logits_view {
  const T* data = nullptr;
  int rows = 0;
  int vocabulary = 0;
  std::int64_t stride = vocabulary;  ///< Elements from one row to the next.

  [[nodiscard]] STAGECRAFT_HOST_DEVICE const T* row(int index) const { return data + (index * stride); }
};

struct sampling_request {
  sampling_settings settings = {};
  int position = 0;  ///< Of the token that these logits follow.

  /// The random numbers of one of the request's samples.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE noisy_score score(int sample) const {
    return {{settings.temperature, settings.seed + sample}, position};
  }
};

/// All arrays are in the back end's memory. Log-probabilities are those of the logits as given.
template <class T>
struct sampling_call {
  logits_view<T> logits = {};
  const sampling_request* requests = nullptr;  ///< [rows]
  token_id* tokens = nullptr;                  ///< [rows][samples]; `no_token` if none can be drawn.
  int samples = 1;                             ///< Sample `i` uses `seed + i`.
  const logit_rules* rules = nullptr;          ///< [rows], or null
  float* scratch = nullptr;                    ///< [rows][vocabulary], only for rules or a processor
  float* logprobs = nullptr;                   ///< [rows][samples] of the drawn tokens, or null
  token_logprob* top = nullptr;                ///< [rows][top_count], the best first
  int top_count = 0;

  [[nodiscard]] bool wants_logprobs() const { return logprobs != nullptr || top_count > 0; }
  [[nodiscard]] logits_view<float> adjusted() const { return {scratch, logits.rows, logits.vocabulary}; }

  /// Throws unless the sizes and pointers make a call. `adjusts` is whether it needs the scratch.
  void check(bool adjusts) const {
    require(logits.vocabulary >= 1 && logits.vocabulary <= token_mass::most_tokens,
            "sampling: the vocabulary is {}; it must be from 1 to {}", logits.vocabulary,
            token_mass::most_tokens);
    require(logits.stride >= logits.vocabulary, "sampling: rows of {} logits cannot be {} apart",
            logits.vocabulary, logits.stride);
    require(logits.rows >= 0 && samples >= 1 && top_count >= 0,
            "sampling: rows, samples and top_count are {}, {} and {}; the least are 0, 1 and 0", logits.rows,
            samples, top_count);
    if (logits.rows == 0) return;
    require(logits.data != nullptr && requests != nullptr && tokens != nullptr,
            "sampling: logits, requests and tokens must all be given");
    require(top_count == 0 || top != nullptr, "sampling: top_count is {}, but top is null", top_count);
    require(!adjusts || scratch != nullptr, "sampling: rules and processors need scratch for {} x {} floats",
            logits.rows, logits.vocabulary);
  }
};

struct sample_state {
  ranked_token::bits best;
  unsigned arrivals;
};

/// A model's `sample` op, whose requests and results are in the batch.
struct sample_call {
  static constexpr std::string_view kernel_name = "sample";
  static constexpr int scratch_rows = 64;
  tensor logits;
  sample_state* states = nullptr;               ///< [outputs], zero before and after.
  float* scratch = nullptr;                     ///< On the GPU, `scratch_rows` of logits.
  tensor output = {.rows = row_kind::outputs};  ///< Empty: the results go to the batch.
};

}  // namespace stagecraft
