#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <span>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/require.hpp"

/// What changes a row's logits before they are sampled.
namespace stagecraft {

/// A span that device code can read too.
template <class T>
struct list_view {
  const T* data = nullptr;
  int size = 0;
};

struct logit_bias {
  token_id token = 0;
  float value = 0;
};

/// What a row's lists say of one token.
struct token_record {
  float bias = 0;
  bool in_prompt = false;
  int times_output = 0;
};

/// The lists are in the back end's memory. Ids outside the vocabulary are ignored.
struct logit_rules {
  list_view<token_id> prompt = {};
  list_view<token_id> output = {};    ///< The tokens generated so far.
  list_view<logit_bias> biases = {};  ///< Of several entries for a token, the last counts.
  float repetition_penalty = 1;       ///< Once for a token of the prompt or the output.
  float frequency_penalty = 0;        ///< For each time that a token is in the output.
  float presence_penalty = 0;         ///< Once for a token of the output.
  /// Bit `token % 32` of word `token / 32` is set if the token may be drawn. Null allows all.
  const std::uint32_t* allowed = nullptr;

  [[nodiscard]] STAGECRAFT_HOST_DEVICE bool penalizes() const {
    return repetition_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0;
  }

  [[nodiscard]] bool is_neutral() const { return !penalizes() && biases.size == 0 && allowed == nullptr; }

  [[nodiscard]] STAGECRAFT_HOST_DEVICE float apply(float logit, token_id token,
                                                   const token_record& record) const {
    if (allowed != nullptr && ((allowed[token / 32] >> (token % 32)) & 1U) == 0) return -INFINITY;
    logit += record.bias;
    if (record.in_prompt || record.times_output > 0)
      logit = logit > 0 ? logit / repetition_penalty : logit * repetition_penalty;
    if (record.times_output == 0) return logit;
    return fmaf(-frequency_penalty, static_cast<float>(record.times_output), logit) - presence_penalty;
  }
};

/// Throws unless every penalty is in its range. It does not read the lists.
inline void check_sampling(const logit_rules& rules) {
  require(std::isfinite(rules.repetition_penalty) && rules.repetition_penalty > 0,
          "repetition_penalty is {}; it must be above 0", rules.repetition_penalty);
  require(std::abs(rules.frequency_penalty) <= 2, "frequency_penalty is {}; it must be from -2 to 2",
          rules.frequency_penalty);
  require(std::abs(rules.presence_penalty) <= 2, "presence_penalty is {}; it must be from -2 to 2",
          rules.presence_penalty);
}

/// Where a logit stands.
struct logit_site {
  int row = 0;
  token_id token = 0;
  int position = 0;
  list_view<token_id> output = {};  ///< From the row's rules.
};

/// Maps one logit to another, where the back end runs.
template <class Processor>
concept logit_processor = requires(const Processor& processor, float logit, const logit_site& site) {
  { processor(logit, site) } -> std::convertible_to<float>;
};

/// Edits a whole row on the host, given its index.
template <class Processor>
concept row_processor = std::invocable<Processor&, int, std::span<float>>;

struct no_processor {
  STAGECRAFT_HOST_DEVICE float operator()(float logit, const logit_site& /*site*/) const { return logit; }
};

}  // namespace stagecraft
