#pragma once

#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "stagecraft/engine/request.hpp"
#include "support/summing_format.hpp"

namespace stagecraft::test {

/// Makes prompts, many of which start alike, and options that between them use every setting.
class random_requests {
 public:
  /// Uses the tokens below 10.
  random_requests(std::uint64_t seed, int vocabulary) : random_(seed), vocabulary_(vocabulary) {}

  int between(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return between(1, count) == 1; }

  std::vector<token_id> prompt(int longest) {
    std::vector<token_id> ids(between(1, longest));
    const int family = between(0, 2);
    const int shared = between(0, longest);
    for (int i = 0; i < std::ssize(ids); ++i) ids[i] = i < shared ? ((i * i) + family) % 10 : token();
    return ids;
  }

  generate_options options(int most_tokens) {
    generate_options made{.max_tokens = between(1, most_tokens), .seed = random_(), .ignore_eos = one_in(2)};
    if (one_in(4)) made.stop_token_ids = {token()};
    if (one_in(4)) made.logprobs = between(0, 3);
    if (one_in(6)) made.prompt_logprobs = between(0, 2);
    if (one_in(6)) {
      made.beam_width = between(1, 4);
      made.n = between(1, made.beam_width);
      made.length_penalty = static_cast<float>(between(0, 2));
      return made;
    }
    if (one_in(2)) {
      made.temperature = 0.9F;
      made.n = one_in(3) ? between(1, 4) : 1;
      made.top_k = one_in(3) ? 4 : 0;
      made.top_p = one_in(3) ? 0.8F : 1;
    }
    if (one_in(5)) made.repetition_penalty = 1.5F;
    if (one_in(5)) made.frequency_penalty = 0.5F;
    if (one_in(5)) made.presence_penalty = -0.25F;
    if (one_in(5)) made.biases = {{token(), 1.5F}};
    if (one_in(10))
      made.processor = [](std::span<const token_id> so_far, std::span<float> logits) {
        logits[so_far.size() % 10] += 2;
      };
    if (one_in(5)) {
      made.format = std::make_shared<summing_format>(vocabulary_);
      made.ignore_eos = false;
      made.stop_token_ids.clear();
      return made;
    }
    if (one_in(5)) made.min_tokens = between(0, made.max_tokens);
    if (one_in(8)) made.allowed_token_ids = {0, 1, 2, 3, 5, 7, 9};
    if (one_in(8)) made.bad_words = {{token()}, {token(), token()}, {token(), token(), token()}};
    return made;
  }

 private:
  token_id token() { return between(0, 9); }

  std::mt19937_64 random_;
  int vocabulary_;
};

}  // namespace stagecraft::test
