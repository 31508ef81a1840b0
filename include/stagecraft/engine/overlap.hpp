#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include "stagecraft/engine/lowered_model.hpp"
#include "stagecraft/graph/stepping.hpp"

namespace stagecraft {

/// Where two-batch overlap cuts a batch on the host: the first half's number of tokens. Decoding sequences
/// are halved. Prompts are cut between sequences, unless that is more lopsided than 3 to 5.
inline int first_half_of(const batch_view& batch) {
  const int middle = batch.tokens / 2;
  int best = 0;
  for (int i = 1; i < batch.sequences; ++i) {
    if (std::abs(batch.first_token[i] - middle) < std::abs(best - middle)) best = batch.first_token[i];
  }
  return 8 * std::abs(best - middle) <= batch.tokens ? best : middle;
}

/// Runs a batch on the host as two halves, each of which computes while the other's transfer is under way.
/// The first is always ahead, so the second may hold the rest of its last sequence.
class overlapped_halves {
 public:
  /// Gives the step that runs a half. It is called whenever the other half has run since.
  using step_maker = std::function<running_step(const batch_view&)>;

  /// False if the batch is one token. It must outlive the halves.
  [[gnu::cold]] bool cut(const batch_view& whole) {
    const int middle = first_half_of(whole);
    if (middle == 0) return false;
    halves_[0].take(whole, 0, middle, 0);
    halves_[1].take(whole, middle, whole.tokens, halves_[0].view.outputs);
    return true;
  }

  [[gnu::cold]] void run(const lowered_model& lowered, profiler* ranges, const step_maker& begin) const {
    stepper a{lowered.plan_for(halves_[0].view, 0), halves_[0].view, begin, "a", ranges};
    stepper b{lowered.plan_for(halves_[1].view, 1), halves_[1].view, begin, "b", ranges};
    interleave(a, b, 0);
  }

  /// As `model::logits`.
  [[gnu::cold]] [[nodiscard]] std::vector<float> logits(const lowered_model& lowered, int first,
                                                        int count) const {
    std::vector<float> all;
    for (int output = first; output < first + count; ++output) {
      const int arena = output < halves_[0].view.outputs ? 0 : 1;
      const tensor& own = lowered.plan_for(halves_.at(arena).view, arena).logits;
      const float* row = own.row<float>(output - (arena * halves_[0].view.outputs));
      all.insert(all.end(), row, row + own.width);
    }
    return all;
  }

 private:
  /// Some tokens of a batch, numbered from 0.
  struct half {
    batch_view view;
    std::vector<output_request> requests;
    std::vector<int> ids;
    std::vector<int> sequence_of;
    std::vector<int> first_token;
    std::vector<int> planned_lengths;

    [[gnu::cold]] void take(const batch_view& whole, int first, int end, int first_output) {
      const int first_sequence = whole.sequence_of[first];
      for (std::vector<int>* list : {&ids, &sequence_of, &first_token, &planned_lengths}) list->clear();
      requests.clear();
      for (int token = first; token < end; ++token) {
        const int sequence = whole.sequence_of[token];
        ids.push_back(whole.id(token));
        sequence_of.push_back(sequence - first_sequence);
        if (token > first && token > whole.first_token[sequence]) continue;
        first_token.push_back(token - first);
        planned_lengths.push_back(whole.planned_length(sequence));
      }
      first_token.push_back(end - first);
      for (int output = first_output; output < whole.outputs && whole.requests[output].token < end; ++output)
        requests.emplace_back(whole.requests[output]).token -= first;

      view = whole;
      view.tokens = end - first;
      view.sequences = static_cast<int>(planned_lengths.size());
      view.outputs = static_cast<int>(requests.size());
      view.longest_chunk = 0;
      for (int i = 0; i < view.sequences; ++i)
        view.longest_chunk = std::max(view.longest_chunk, first_token[i + 1] - first_token[i]);
      view.requests = requests.data();
      view.ids = ids.data();
      view.sequence_of = sequence_of.data();
      view.first_token = first_token.data();
      view.planned_lengths = planned_lengths.data();
      view.positions += first;
      view.first_page += first_sequence;
      view.rules += whole.has_rules ? first_output : 0;
      view.sampled += first_output;
      view.results += first_output;
      view.top += std::ptrdiff_t{first_output} * most_top_logprobs;
    }
  };

  /// A plan, in the stages that its transfers' yields make.
  struct stepper {
    const plan& all;
    const batch_view& batch;
    const step_maker& begin;
    const char* name;
    profiler* ranges;
    std::size_t next = 0;

    [[nodiscard]] int stage_count() const { return static_cast<int>(all.yields.size()) + 1; }

    [[gnu::cold]] void step() {
      const running_step on = begin(batch);
      const profile_range stage(ranges, name, std::to_string(next));
      std::size_t first = next == 0 ? 0 : all.yields[next - 1];
      if (next > 0) {
        const profile_range waiting(ranges, "", "finish_transfer");
        all.run(on, first, first + 1);
        ++first;
      }
      all.run(on, first, next < all.yields.size() ? all.yields[next] : all.launches.size());
      ++next;
    }
  };

  std::array<half, 2> halves_;
};

}  // namespace stagecraft
