#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/logit_share.cuh"

/// Draws from rows with top-k, top-p and min-p. Each filter keeps the tokens from some rank up, and the draw
/// is the kept token with the best noisy score.
namespace stagecraft::cuda_kernels {

/// A team's work on one row. All its threads hold the same limits and take the same branches.
template <class T>
class row_sampler {
 public:
  __device__ row_sampler(row_team& team, const T* logits, int vocabulary, const sampling_settings& settings)
      : team_(team), logits_(logits), share_(logits, vocabulary) {
    const int k = settings.top_k < vocabulary ? settings.top_k : 0;
    const row_extent extent = share_.measure(team_, k);
    usable_ = extent.largest > -INFINITY;
    floor_ = ranked_token::least_with(extent.largest);
    if (!isfinite(extent.largest) || settings.temperature == 0) return;

    mass_ = token_mass(extent.largest, settings.temperature);
    float floor = k > 0 ? find_top_k(k, extent) : extent.least;
    if (settings.top_p < 1) floor = bracket_top_p(settings.top_p, floor, extent.largest, vocabulary);
    floor_ = ranked_token::least_with(fmaxf(floor, mass_.logit_at(settings.min_p)));
  }

  /// A winner between `floor_` and `certain_` is tested against top-p, and its verdict moves one of them.
  __device__ token_id draw(const noisy_score& score) {
    while (usable_) {
      ranked_token::bits best = 0;
      for_each_from(floor_, [&](float logit, token_id token) {
        best = max(best, ranked_token::make(score(logit, token), token));
      });
      const token_id winner = ranked_token::token_of(team_.largest(best));
      if (winner == no_token || floor_ >= certain_) return winner;
      const ranked_token::bits rank = ranked_token::make(static_cast<float>(logits_[winner]), winner);
      if (rank >= certain_) return winner;

      token_mass::units above = 0;
      for_each_from(rank + 1, [&](float logit, token_id /*token*/) { above += mass_(logit); });
      if (team_.sum(above) < nucleus_) {
        certain_ = rank;
        return winner;
      }
      floor_ = rank + 1;
    }
    return no_token;
  }

 private:
  static constexpr int bins = row_team::bins;

  __device__ void for_each_from(ranked_token::bits floor, auto visit) const {
    share_.for_each_from(ranked_token::value_of(floor), [&](float logit, token_id token) {
      if (ranked_token::make(logit, token) >= floor) visit(logit, token);
    });
  }

  /// A logit that parts the best k and their ties from the rest, by counting over ever fewer keys.
  __device__ float find_top_k(int k, const row_extent& extent) {
    std::uint32_t low = key_of(extent.bound);
    std::uint32_t high = key_of(extent.largest);
    while (low < high) {
      const int shift = max(0, __clz(bins - 1) - __clz(static_cast<int>(high - low)));
      const auto counts = team_.accumulate(0, [&](const row_team::histogram& histogram) {
        row_team::weight above = 0;
        share_.for_each_from(value_of_key(low), [&](float logit, token_id /*token*/) {
          if (key_of(logit) > high) {
            ++above;
          } else {
            histogram.add(static_cast<int>((high - key_of(logit)) >> shift), 1);
          }
        });
        return above;
      });
      const int bin = team_.bin_reaching(counts, k);
      if (bin == bins) break;  // Fewer than k logits are above minus infinity.
      high -= static_cast<std::uint32_t>(bin) << shift;
      low = high - min(high - low, (1U << shift) - 1);
      if (team_.lands_on(counts, k)) break;
    }
    return value_of_key(low);
  }

  /// Sums the mass of the logits from `floor` up in equal bins. Sets `nucleus_`, and `certain_` just above the
  /// bin in which the nucleus ends; returns a logit just below that bin.
  __device__ float bracket_top_p(float top_p, float floor, float largest, int vocabulary) {
    // All the tokens below this have less mass together than top-p drops.
    const float low = fmaxf(floor, mass_.logit_at((1 - fmaxf(top_p, 0)) / (2.0F * vocabulary)));
    const float width = (largest - low) / (bins - 1);
    const bool has_bins = width > 1e-30F && width < 1e30F;
    const float binned_from = has_bins ? low : INFINITY;
    const float per_logit = 1 / width;
    const auto sums = team_.accumulate(bins - 1, [&](const row_team::histogram& histogram) {
      token_mass::units below = 0;
      if (!share_.reaches(floor)) return below;
      share_.for_all([&](float logit) {
        const token_mass::units mass = mass_(logit);
        if (logit >= binned_from) {
          histogram.add(static_cast<int>((largest - logit) * per_logit), mass);
        } else if (logit >= floor) {
          below += mass;
        }
      });
      return below;
    });
    nucleus_ = token_mass::nucleus(top_p, sums.total);
    certain_ = ranked_token::make(largest, 0);
    if (!has_bins) return low;
    constexpr float slack = 0.01F;  // Of a bin; rounding moves a logit by less than a tenth of this.
    const auto bin = static_cast<float>(team_.bin_reaching(sums, nucleus_));
    certain_ = ranked_token::least_with(__fmaf_ru(slack - bin, width, largest));
    return fmaxf(low, __fmaf_rd(-1 - slack - bin, width, largest));
  }

  row_team& team_;
  const T* logits_;
  logit_share<T> share_;
  token_mass mass_{0, 1};
  bool usable_ = false;
  ranked_token::bits floor_ = 0;    ///< No token below it is kept.
  ranked_token::bits certain_ = 0;  ///< Top-p keeps every token from here up.
  token_mass::units nucleus_ = 0;
};

/// `Rows` has `request(row)`, which is read before the wait, `samples()` and `publish(row, sample, token)`.
template <class T, class Rows>
__global__ STAGECRAFT_TEAM_OF(sampler_tuning::blocks)
    __launch_bounds__(sampler_tuning::threads, sampler_tuning::resident) void draw_kernel(
        const __grid_constant__ logits_view<T> logits, const __grid_constant__ Rows rows) {
  __shared__ row_team::storage shared;
  let_next_kernel_start();
  if (row_team::is_spare()) return;
  const int row = row_team::index();
  const sampling_request request = rows.request(row);
  row_team team(shared);
  wait_for_inputs();

  row_sampler<T> sampler(team, logits.row(row), logits.vocabulary, request.settings);
  for (int sample = 0; sample < rows.samples(); ++sample) {
    const token_id token = sampler.draw(request.score(sample));
    if (row_team::member() == 0) rows.publish(row, sample, token);
  }
}

inline launch_shape team_for_each_row(int rows) {
  return {dim3(rows * sampler_tuning::blocks), sampler_tuning::threads};
}

template <class T, class Rows>
void launch_draw(launcher& queue, const logits_view<T>& logits, const Rows& rows) {
  queue.launch(draw_kernel<T, Rows>, team_for_each_row(logits.rows), logits, rows);
}

}  // namespace stagecraft::cuda_kernels
