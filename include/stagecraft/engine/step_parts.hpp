#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/engine/halves.hpp"
#include "stagecraft/engine/lowered_model.hpp"
#include "stagecraft/graph/stepping.hpp"

namespace stagecraft {

/// Runs a step on any back end: whole or, with two-batch overlap, as two halves, each of which computes while
/// the other's transfer is under way. The first is always ahead, so the second may hold the rest of its last
/// sequence.
///
/// `step_of(part)` gives the `running_step` of a part. It is called again whenever the other has run since.
class step_parts {
 public:
  /// The model and the profiler must outlive it. One that times each group gets whole steps.
  step_parts(const lowered_model& lowered, profiler* ranges)
      : lowered_(lowered),
        ranges_(ranges),
        overlaps_(lowered.arenas() > 1 && (ranges == nullptr || !ranges->measures())) {}

  /// The parts of the newest step. Their chunks last as long as those that it was given.
  [[nodiscard]] std::span<const batch_part> all() const { return std::span(parts_).first(count_); }

  void take_whole(std::span<const chunk> chunks, const batch_shape& shape) {
    parts_ = {batch_part{.chunks = chunks, .shape = shape, .cached_tokens = cached_tokens(chunks)}};
    count_ = 1;
  }

  void take(std::span<const chunk> chunks, const batch_shape& shape) {
    take_whole(chunks, shape);
    const int middle = overlaps_ ? detail::first_half_of(chunks, shape.tokens) : 0;
    if (middle == 0) return;
    parts_ = detail::halves_of(parts_[0], middle, cut_chunks_);
    count_ = 2;
  }

  /// To the end or, unless it `draws`, to the logits.
  template <class Steps>
  void run(const Steps& step_of, bool draws = true) const {
    const plan& first = plan_of(parts_[0]);
    if (count_ == 1)
      return first.run(step_of(parts_[0]), 0, draws ? first.launches.size() : first.first_draw, ranges_);
    stepper<Steps> a{first, parts_[0], step_of, "a", ranges_};
    stepper<Steps> b{plan_of(parts_[1]), parts_[1], step_of, "b", ranges_};
    interleave(a, b, 0);
    if (draws) draw(step_of);  // Only now, since either half may look up the tokens that it overwrites.
  }

  /// From the logits to the end.
  void draw(const auto& step_of) const {
    for (const batch_part& part : all()) {
      const plan& own = plan_of(part);
      own.run(step_of(part), own.first_draw, own.launches.size(), ranges_);
    }
  }

  /// As `model::logits`.
  [[nodiscard]] std::vector<float> logits(int first, int count, device_link& link) const {
    const std::size_t width = lowered_.info().vocab_size;
    std::vector<float> rows(count * width);
    for (const batch_part& part : all()) {
      const int start = std::max(first, part.first_output);
      const int end = std::min(first + count, part.first_output + part.shape.outputs);
      if (start >= end) continue;
      link.copy(&rows[(start - first) * width], plan_of(part).logits.row<float>(start - part.first_output),
                sizeof(float) * (end - start) * width);
    }
    return rows;
  }

 private:
  /// A plan up to its logits, in the stages that its transfers' yields make.
  template <class Steps>
  struct stepper {
    const plan& all;
    const batch_part& part;
    const Steps& step_of;
    const char* name;
    profiler* ranges;
    std::size_t next = 0;

    [[nodiscard]] int stage_count() const { return static_cast<int>(all.yields.size()) + 1; }

    [[gnu::cold]] void step() {
      const running_step on = step_of(part);
      const profile_range stage(ranges, name, std::to_string(next));
      std::size_t first = next == 0 ? 0 : all.yields[next - 1];
      if (next > 0) {
        const profile_range waiting(ranges, "", "finish_transfer");
        all.run(on, first, first + 1);
        ++first;
      }
      all.run(on, first, next < all.yields.size() ? all.yields[next] : all.first_draw);
      ++next;
    }
  };

  [[nodiscard]] const plan& plan_of(const batch_part& part) const {
    return lowered_.plan_for(part.shape, part.index);
  }

  const lowered_model& lowered_;
  profiler* ranges_;
  bool overlaps_;
  std::array<batch_part, 2> parts_;
  std::size_t count_ = 0;
  std::vector<chunk> cut_chunks_;
};

}  // namespace stagecraft
