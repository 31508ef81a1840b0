#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "stagecraft/engine/generator.hpp"

namespace stagecraft {

namespace detail {

/// Runs one sequence with an output for every token, and calls `collect(results)` after each step.
void predict_each(model& runner, std::span<const token_id> ids, std::span<const token_id> targets,
                  const auto& collect) {
  const model_info& info = runner.info();
  const int length = static_cast<int>(ids.size());
  std::vector<int> pages(ceil_div(length, info.limits.page_tokens));
  std::iota(pages.begin(), pages.end(), 0);
  for (int start = 0; start < length; start += info.limits.outputs) {
    const int count = std::min(info.limits.outputs, length - start);
    const chunk part{ids.subspan(start, count),
                     start,
                     pages,
                     count,
                     {},
                     targets.empty() ? targets : targets.subspan(start, count),
                     length + (targets.empty() ? 0 : 1)};
    runner.submit({&part, 1});
    collect(runner.wait());
  }
}

inline void check_text(std::span<const token_id> ids, const model_info& info) {
  require(std::ssize(ids) <= info.max_context, "the text has {} tokens; the context holds {}", ids.size(),
          info.max_context);
  require_known(ids, info);
}

}  // namespace detail

/// The log-probability of each token after the first, given those before it.
inline std::vector<float> log_probabilities(model& runner, std::span<const token_id> ids) {
  require(ids.size() >= 2, "scoring needs at least 2 tokens; the text has {}", ids.size());
  detail::check_text(ids, runner.info());
  std::vector<float> all;
  detail::predict_each(runner, ids.first(ids.size() - 1), ids.subspan(1),
                       [&](const std::vector<output_result>& results) {
                         for (const output_result& result : results) {
                           finite_or_throw(result, runner.info());
                           all.push_back(result.target_logprob);
                         }
                       });
  return all;
}

/// The logits after each token, as [ids][vocab_size].
inline std::vector<float> all_logits(model& runner, std::span<const token_id> ids) {
  detail::check_text(ids, runner.info());
  std::vector<float> all;
  all.reserve(ids.size() * runner.info().vocab_size);
  detail::predict_each(runner, ids, {}, [&](const std::vector<output_result>& /*results*/) {
    const std::vector<float> rows = runner.logits();
    all.insert(all.end(), rows.begin(), rows.end());
  });
  return all;
}

}  // namespace stagecraft
