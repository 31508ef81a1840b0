#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <span>
#include <vector>

#include "stagecraft/engine/packed_batch.hpp"

/// How two-batch overlap cuts a step.
namespace stagecraft::detail {

/// The first half's number of tokens, or 0 for a step that cannot be cut. Decoding sequences are halved.
/// Prompts are cut between sequences, unless that is more lopsided than 3 to 5. Guesses stay together.
inline int first_half_of(std::span<const chunk> chunks, int tokens) {
  const int middle = tokens / 2;
  int best = 0;
  int start = 0;
  bool may_cut_inside = true;
  for (const chunk& part : chunks) {
    if (std::abs(start - middle) < std::abs(best - middle)) best = start;
    if (start <= middle) may_cut_inside = part.guesses == 0;
    start += static_cast<int>(part.ids.size());
  }
  return may_cut_inside && 8 * std::abs(best - middle) > tokens ? middle : best;
}

/// Takes the first `count` tokens out of `rest`, as a chunk that predicts what the whole would have.
inline chunk take_start(chunk& rest, int count) {
  const int size = static_cast<int>(rest.ids.size());
  const int outputs = std::max(0, rest.outputs - (size - count));
  const std::size_t targets = std::min<std::size_t>(outputs, rest.targets.size());
  if (rest.planned_length == 0) rest.planned_length = rest.start + size;
  chunk first = rest;
  first.ids = rest.ids.first(count);
  first.outputs = outputs;
  first.targets = rest.targets.first(targets);
  first.rules = {};
  first.late_mask = false;
  rest.ids = rest.ids.subspan(count);
  rest.start += count;
  rest.outputs -= outputs;
  rest.targets = rest.targets.subspan(targets);
  return first;
}

/// `whole`, with the sizes of `chunks` and of `padding` more sequences.
inline batch_shape resized(batch_shape whole, std::span<const chunk> chunks, int padding) {
  whole.tokens = whole.outputs = padding;
  whole.sequences = padding + static_cast<int>(chunks.size());
  whole.longest_chunk = whole.late_masks = 0;
  for (const chunk& part : chunks) {
    const int size = static_cast<int>(part.ids.size());
    whole.tokens += size;
    whole.outputs += part.outputs;
    whole.longest_chunk = std::max(whole.longest_chunk, size);
    whole.late_masks += part.late_mask ? 1 : 0;
  }
  return whole;
}

/// Cuts a step after `middle` tokens. The halves' chunks are in `kept`, and the second has any padding.
[[gnu::cold]] inline std::array<batch_part, 2> halves_of(const batch_part& whole, int middle,
                                                         std::vector<chunk>& kept) {
  kept.assign(whole.chunks.begin(), whole.chunks.end());
  int count = 0;
  for (int left = middle; left > 0; left -= static_cast<int>(kept[count++].ids.size())) {
    if (std::ssize(kept[count].ids) > left) kept.insert(kept.begin() + count, take_start(kept[count], left));
  }
  const std::span<const chunk> first = std::span(kept).first(count);
  const std::span<const chunk> second = std::span(kept).subspan(count);
  const int padding = whole.shape.sequences - static_cast<int>(whole.chunks.size());
  const batch_part a{first, resized(whole.shape, first, 0)};
  return {a, {second, resized(whole.shape, second, padding), 1, a.shape.outputs}};
}

}  // namespace stagecraft::detail
