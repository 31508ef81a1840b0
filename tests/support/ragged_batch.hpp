#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <random>
#include <vector>

#include "stagecraft/core/batch.hpp"

/// Batches for calling kernels without a model.
namespace stagecraft::test {

/// New tokens from `start` up to `end` of the sequence with these pages.
struct run_of_tokens {
  int start;
  int end;
  std::vector<int> pages;
  int planned_length = 0;
};

/// A batch's arrays, end to end.
class ragged_batch {
 public:
  explicit ragged_batch(const std::vector<run_of_tokens>& runs) {
    std::vector<int> parts[6];
    auto& [positions, sequence_of, first_token, first_page, pages, planned_lengths] = parts;
    for (const run_of_tokens& run : runs) {
      first_token.push_back(static_cast<int>(positions.size()));
      // Page tables may lie in any order; these lie backwards.
      for (int& first : first_page) first += static_cast<int>(run.pages.size());
      first_page.push_back(0);
      pages.insert(pages.begin(), run.pages.begin(), run.pages.end());
      planned_lengths.push_back(run.planned_length);
      for (int position = run.start; position < run.end; ++position) positions.push_back(position);
      sequence_of.resize(positions.size(), shape_.sequences++);
      shape_.longest_chunk = std::max(shape_.longest_chunk, run.end - run.start);
      shape_.longest_context = std::max(shape_.longest_context, run.end);
    }
    first_token.push_back(shape_.tokens = static_cast<int>(positions.size()));
    for (const std::vector<int>& part : parts) {
      starts_.push_back(words.size());
      words.insert(words.end(), part.begin(), part.end());
    }
  }

  /// `base` is where a copy of `words` lies.
  [[nodiscard]] batch_view view(const int* base) const {
    return {shape_,
            nullptr,
            nullptr,
            base + starts_[0],
            base + starts_[1],
            base + starts_[2],
            base + starts_[3],
            base + starts_[4],
            base + starts_[5]};
  }

  std::vector<int> words;

 private:
  batch_shape shape_;
  std::vector<std::size_t> starts_;
};

/// Whole sequences of these lengths, whose pages are dealt at random from `first_page` on.
inline std::vector<run_of_tokens> deal_pages(const std::vector<int>& lengths, int page_tokens,
                                             std::mt19937& random, int first_page = 0) {
  std::vector<int> free;
  for (const int length : lengths) free.resize(free.size() + ceil_div(length, page_tokens));
  std::iota(free.begin(), free.end(), first_page);
  std::shuffle(free.begin(), free.end(), random);
  std::vector<run_of_tokens> runs;
  for (const int length : lengths) {
    runs.push_back({0, length, {free.end() - ceil_div(length, page_tokens), free.end()}, length});
    free.resize(free.size() - runs.back().pages.size());
  }
  return runs;
}

inline batch_limits limits_of(const std::vector<run_of_tokens>& runs, int page_tokens) {
  batch_limits limits{.sequences = static_cast<int>(runs.size()), .page_tokens = page_tokens};
  for (const run_of_tokens& run : runs) limits.pages += static_cast<int>(run.pages.size());
  return limits;
}

}  // namespace stagecraft::test
