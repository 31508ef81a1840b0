#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "stagecraft/api/language_model.hpp"
#include "stagecraft/engine/model_drafter.hpp"

namespace stagecraft {
namespace detail {

/// Models of one family pad their vocabularies differently, so with tokenizers only the tokens count.
inline void require_same_tokens(const language_model& small, const model_info& target,
                                const token_speller& spell) {
  const int size = small.info().vocab_size;
  if (!spell || !small.has_tokenizer()) {
    return require(size == target.vocab_size,
                   "the draft model's vocabulary does not fit: it has {} tokens, and the model has {}", size,
                   target.vocab_size);
  }
  for (token_id token = 0; token < std::max(size, target.vocab_size); ++token) {
    const std::string own = token < size ? small.vocabulary().bytes_of(token, false) : "";
    const std::string wanted = token < target.vocab_size ? spell(token) : "";
    require(own == wanted, "the draft model's vocabulary does not fit: its token {} is not the model's",
            token);
  }
}

}  // namespace detail

/// For `speculation_options::drafts`. `load` is called once for each engine, after its own model has loaded.
/// `cost` is the time of the draft model's step over the model's; by default, the ratio of their weights.
inline drafter_maker draft_model(std::function<language_model()> load, std::optional<double> cost = {}) {
  require(cost.value_or(0) >= 0, "the draft model's cost is {}; it must be 0 or more", cost.value_or(0));
  return [load = std::move(load), cost](const model_info& target, const token_speller& spell) {
    language_model small = load();
    detail::require_same_tokens(small, target, spell);
    const double ratio = static_cast<double>(small.info().memory.weight_bytes) /
                         static_cast<double>(std::max<std::size_t>(target.memory.weight_bytes, 1));
    return std::make_unique<model_drafter>(std::move(small).take_model(), cost.value_or(ratio));
  };
}

}  // namespace stagecraft
