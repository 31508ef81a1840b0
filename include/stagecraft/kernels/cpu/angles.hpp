#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <tuple>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/kernels/common/rotation.hpp"
#include "stagecraft/kernels/cpu/scratch.hpp"
#include "stagecraft/kernels/cpu/thread_pool.hpp"

namespace stagecraft::cpu_kernels {

/// For each token of a step and each element of a head, what a rotation multiplies the element by, and what
/// it multiplies its partner by. Layers that rotate alike share one table.
class angle_table {
 public:
  explicit angle_table(std::size_t usual_bytes) : memory_(usual_bytes) {}

  void forget() { known_.reset(); }

  void prepare(const rotation& by, int head_size, const batch_view& batch, thread_pool& pool) {
    const key wanted{by.frequencies,   by.pairs,          by.interleaved, by.multiplier,
                     by.longest_short, by.dynamic_factor, head_size};
    if (by.pairs == 0 || known_ == wanted) return;
    width_ = round_up(head_size, chunk_columns);
    table_ = reinterpret_cast<float*>(memory_.reserve(2 * sizeof(float) * width_ * batch.tokens));
    pool.run(batch.tokens, [&](thread_pool::tasks& tokens) {
      while (const auto token = tokens.next()) fill(by, batch, *token);
    });
    known_ = wanted;
  }

  [[nodiscard]] float* cosines(int token) const { return table_ + (2 * width_ * token); }
  [[nodiscard]] float* sines(int token) const { return cosines(token) + width_; }

 private:
  using key = std::tuple<const float*, int, bool, float, int, float, int>;

  void fill(const rotation& by, const batch_view& batch, int token) const {
    std::fill_n(cosines(token), width_, 1.0F);
    std::fill_n(sines(token), width_, 0.0F);
    const int planned_length = batch.planned_length(batch.sequence_of[token]);
    for (int pair = 0; pair < by.pairs; ++pair) {
      const float angle = static_cast<float>(batch.positions[token]) * by.frequency(pair, planned_length);
      const float cosine = std::cos(angle) * by.multiplier;
      const float sine = std::sin(angle) * by.multiplier;
      cosines(token)[by.first_of(pair)] = cosine;
      cosines(token)[by.second_of(pair)] = cosine;
      sines(token)[by.first_of(pair)] = -sine;
      sines(token)[by.second_of(pair)] = sine;
    }
  }

  scratch memory_;
  float* table_ = nullptr;
  std::size_t width_ = 0;
  std::optional<key> known_;
};

}  // namespace stagecraft::cpu_kernels
