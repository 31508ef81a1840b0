#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "stagecraft/engine/model.hpp"

namespace stagecraft::test {

/// The logits after each token of each sequence. In every step, each unfinished sequence gives its next
/// `chunk_size()` tokens. Pages are dealt out in turn from the end of the cache.
inline std::vector<std::vector<float>> stepwise_logits(model& runner,
                                                       const std::vector<std::vector<token_id>>& sequences,
                                                       const std::function<int()>& chunk_size) {
  const model_info& info = runner.info();
  std::vector<std::vector<int>> pages(sequences.size());
  std::vector<std::vector<float>> logits(sequences.size());
  int next_page = info.limits.pages;
  while (true) {
    std::vector<chunk> chunks;
    std::vector<std::size_t> owners;
    for (std::size_t i = 0; i < sequences.size(); ++i) {
      const int start = static_cast<int>(logits[i].size() / info.vocab_size);
      const int count = std::min(chunk_size(), static_cast<int>(sequences[i].size()) - start);
      if (count == 0) continue;
      while (std::ssize(pages[i]) * info.limits.page_tokens < start + count) pages[i].push_back(--next_page);
      chunks.push_back({std::span(sequences[i]).subspan(start, count), start, pages[i], count});
      owners.push_back(i);
    }
    if (chunks.empty()) return logits;
    runner.submit(chunks);
    const std::vector<float> rows = runner.logits(0, static_cast<int>(runner.wait().size()));
    auto row = rows.begin();
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      const auto end = row + (std::ptrdiff_t{chunks[i].outputs} * info.vocab_size);
      logits[owners[i]].insert(logits[owners[i]].end(), row, end);
      row = end;
    }
  }
}

}  // namespace stagecraft::test
