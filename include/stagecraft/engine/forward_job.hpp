#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/engine/job.hpp"

namespace stagecraft {

struct forward_result {
  std::vector<int> positions;  ///< In order.
  tapped_key logits;
  std::vector<tapped_key> keys;  ///< In the order that they are written.

  /// A key's values at a position. If several operations of the layer write it, `occurrence` counts them.
  [[nodiscard]] std::span<const float> at(std::string_view key, int layer, int position,
                                          int occurrence = 0) const {
    for (const tapped_key& found : keys) {
      if (found.key == key && found.layer == layer && occurrence-- == 0) return row(found, position);
    }
    fail("forward: \"{}\" was not tapped that often in layer {}", key, layer);
  }

  /// The logits that follow the token at a position.
  [[nodiscard]] std::span<const float> logits_at(int position) const { return row(logits, position); }

 private:
  [[nodiscard]] std::span<const float> row(const tapped_key& of, int position) const {
    const auto found = std::ranges::lower_bound(positions, position);
    require(found != positions.end() && *found == position, "forward: position {} was not kept", position);
    return std::span(of.values).subspan((found - positions.begin()) * of.width, of.width);
  }
};

/// Runs a text once, and keeps its logits and tapped keys at the result's positions.
class forward_job final : public job {
 public:
  forward_job(std::shared_ptr<channel> results, std::uint64_t number, const job_context& context,
              std::vector<tap> taps, std::shared_ptr<forward_result> result)
      : job(std::move(results), number, context), taps_(std::move(taps)), result_(std::move(result)) {}

  [[nodiscard]] pace needs() const override { return pace::traced; }

  void start(scheduler& queue) override {
    strand& only = begin(0);
    only.next_output = result_->positions.front();
    only.shares = false;  // A trace that fails would leave pages that others could find unwritten.
    only.outputs_apart = true;
    queue.add(only);
  }

  void trace(model& source, const chunk& part, scheduler& queue) override {
    std::vector<tapped_key> traced = source.trace(part, taps_);
    const std::vector<int>& positions = result_->positions;
    const int end_position = part.start + part.outputs;
    std::vector<tapped_key>& keys = result_->keys;
    const bool is_first = result_->logits.width == 0;
    if (is_first) {
      result_->logits = traced.front();
      keys.assign(traced.begin() + 1, traced.end());
    }
    // Steps of other sizes may fuse, and so hide, other keys.
    const auto find = [&](const tapped_key& key) {
      return std::ranges::find(traced.begin() + 1, traced.end(), key.order, &tapped_key::order);
    };
    std::erase_if(keys, [&](const tapped_key& key) { return find(key) == traced.end(); });
    for (std::size_t i = 0; i <= keys.size(); ++i) {
      tapped_key& kept = i == 0 ? result_->logits : keys[i - 1];
      const std::vector<float>& values = i == 0 ? traced.front().values : find(kept)->values;
      if (is_first) {
        kept.values.clear();
        kept.values.reserve(positions.size() * kept.width);
      }
      for (auto at = std::ranges::lower_bound(positions, part.start);
           at != positions.end() && *at < end_position; ++at) {
        const auto row = values.begin() + (std::ptrdiff_t{*at - part.start} * kept.width);
        kept.values.insert(kept.values.end(), row, row + kept.width);
      }
    }
    if (end_position <= positions.back()) return;
    results().add(0, {}, "", finish_reason::length);
    cancel(queue);
  }

 private:
  std::vector<tap> taps_;
  std::shared_ptr<forward_result> result_;
};

}  // namespace stagecraft
