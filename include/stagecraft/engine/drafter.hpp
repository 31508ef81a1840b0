#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/engine/model.hpp"

/// What guesses tokens for the model to check. See docs/speculation.md.
namespace stagecraft {

/// A sequence that wants guesses.
struct draft {
  std::uint64_t sequence = 0;        ///< The same in every call, and never another's.
  std::span<const token_id> tokens;  ///< Its prompt and its output so far.
  /// Its pages in the model's cache, by which a head finds what an inserted operation stored for each token.
  /// The last token may not have run yet.
  std::span<const int> pages = {};
  int planned_length = 0;
  sampling_settings sampling = {};  ///< A guess that is drawn with these gets the model's own noise.
  logit_rules penalties = {};       ///< It has no lists, but for the size of `prompt`.
  int most = 0;
  std::vector<token_id> guesses = {};  ///< The answer: from none to `most` tokens that may follow.
};

/// Nothing that it answers or throws changes a result. Only the thread that runs the steps calls it.
class drafter {
 public:
  drafter() = default;
  drafter(const drafter&) = delete;
  drafter& operator=(const drafter&) = delete;
  virtual ~drafter() = default;

  /// Gets all of a step's sequences together. Their spans last until it returns.
  virtual void propose(std::span<draft> drafts) = 0;
  /// The sequence has ended.
  virtual void forget(std::uint64_t /*sequence*/) noexcept {}
  /// The time that one guess takes, in steps of the model.
  [[nodiscard]] virtual double cost() const { return 0; }
};

/// The bytes of a token; none for an id that has no token.
using token_speller = std::function<std::string(token_id)>;

/// Gets the model to guess for, and its speller if it has a tokenizer. Throws if it cannot serve them.
using drafter_maker = std::function<std::unique_ptr<drafter>(const model_info&, const token_speller&)>;

}  // namespace stagecraft
