#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "support/plain_loop.hpp"
#include "support/random_requests.hpp"
#include "support/ranks.hpp"

namespace stagecraft::test {

/// With a cache too small for all the requests below.
inline load_options crowded(load_options options) {
  options.max_batch_tokens = 50;
  options.max_context = 128;
  options.cache_tokens = 512;
  return options;
}

/// Requests with every setting get what a plain loop over the logits does.
inline void expect_plain_results(language_model& llm) {
  const plain_loop plain{
      [&](std::span<const token_id> so_far) {
        return llm.forward(so_far, {}, {static_cast<int>(so_far.size()) - 1}).logits.values;
      },
      llm.end_tokens(), llm.info().max_context};
  random_requests random(7, llm.info().vocab_size);
  std::vector<std::pair<generate_options, request_handle>> requests;
  for (int i = 0; i < 30; ++i) {
    const generate_options settings = random.options(6);
    requests.emplace_back(settings, llm.submit(random.prompt(80), settings));
  }
  for (auto& request : requests) request.second.get();
  for (auto& [settings, handle] : requests) {
    const generation result = handle.get();
    EXPECT_TRUE(same_tokens(result.samples, plain.run(result.prompt_token_ids, settings)));
    if (settings.logprobs.value_or(0) == 0) continue;
    EXPECT_NEAR(result.logprobs.at(0).top.at(0).logprob,
                std::ranges::max(plain_loop::log_softmax(plain.logits_after(result.prompt_token_ids))), 1e-4);
  }
}

inline void expect_plain_results(const parallel_options& split, const load_options& options) {
  run_job(split, fixture_loader("llama", crowded(options)),
          [](language_model& llm) { expect_plain_results(llm); });
}

}  // namespace stagecraft::test
