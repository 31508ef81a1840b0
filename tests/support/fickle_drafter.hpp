#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <utility>
#include <vector>

#include "stagecraft/engine/drafter.hpp"
#include "support/random_requests.hpp"

namespace stagecraft::test {

/// Gives another drafter's guesses as they are or spoiled, and sometimes throws.
class fickle_drafter final : public drafter {
 public:
  fickle_drafter(std::unique_ptr<drafter> honest, std::uint64_t seed, int vocabulary)
      : honest_(std::move(honest)), random_(seed, vocabulary), vocabulary_(vocabulary) {}

  void propose(std::span<draft> drafts) override {
    honest_->propose(drafts);
    for (draft& one : drafts) spoil(one.guesses);
    if (random_.one_in(15)) throw std::runtime_error("no guess");
  }

  void forget(std::uint64_t sequence) noexcept override { honest_->forget(sequence); }

 private:
  void spoil(std::vector<token_id>& guesses) {
    if (random_.one_in(8)) guesses.resize(random_.between(0, 40), 1);
    if (guesses.empty() || random_.one_in(2)) return;
    token_id& spoiled = guesses[random_.between(0, static_cast<int>(guesses.size()) - 1)];
    spoiled = (spoiled + 1) % vocabulary_;
    if (random_.one_in(4)) spoiled = random_.one_in(2) ? vocabulary_ : -1;
  }

  std::unique_ptr<drafter> honest_;
  random_requests random_;
  int vocabulary_;
};

inline drafter_maker fickle(drafter_maker honest, std::uint64_t seed) {
  return [honest = std::move(honest), seed](const model_info& target, const token_speller& spell) {
    return std::make_unique<fickle_drafter>(honest(target, spell), seed, target.vocab_size);
  };
}

}  // namespace stagecraft::test
