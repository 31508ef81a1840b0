#pragma once

#include <cmath>
#include <cstdint>

#include "stagecraft/kernels/common/sampling_calls.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"
#include "stagecraft/kernels/cuda/logit_share.cuh"

/// Draws from rows with top-k, top-p and min-p. Each filter keeps the tokens from some rank up, and the draw
/// is the kept token with the best noisy score.
namespace stagecraft::cuda_kernels {

/// A team's work on one row. All its threads hold the same limits and take the same branches. Estimates only
/// save work: where they cannot decide, integer sums do.
template <class T>
class row_sampler {
 public:
  __device__ row_sampler(row_team& team, const T* logits, int vocabulary, const sampling_settings& settings)
      : team_(team), logits_(logits), share_(logits, vocabulary), top_p_(settings.top_p) {
    const int k = settings.top_k < vocabulary ? settings.top_k : 0;
    const row_extent extent = share_.measure(team_, k);
    largest_ = extent.largest;
    floor_ = ranked_token::least_with(largest_);
    if (!isfinite(largest_) || settings.temperature == 0) return;

    mass_ = token_mass(largest_, settings.temperature);
    top_k_floor_ = k > 0 ? find_top_k(k, extent.bound) : extent.least;
    float floor = top_p_ < 1 ? bracket_top_p(vocabulary) : top_k_floor_;
    if (settings.min_p > 0) {
      floor = fmaxf(floor, mass_.logit_at(settings.min_p));
      kept_mass_ = 1;
    }
    floor_ = ranked_token::least_with(floor);
  }

  /// A winner between `floor_` and `certain_` is tested against top-p, and its verdict moves one of them.
  __device__ token_id draw(const noisy_score& score) {
    if (!(largest_ > -INFINITY)) return no_token;
    // The winning score is the logarithm of the kept mass plus Gumbel noise, which is below -2.5 five times
    // in a million. A token that cannot reach the bar needs no logarithms.
    float bar = score.with_noise(largest_, __logf(kept_mass_) - 2.5F);
    while (true) {
      const ranked_token::bits best = team_.largest(own_best(score, bar));
      if (best < ranked_token::least_with(bar) && bar > -INFINITY) {
        bar = -INFINITY;
        continue;
      }
      const token_id winner = ranked_token::token_of(best);
      if (winner == no_token || floor_ >= certain_) return winner;
      const auto logit = static_cast<float>(logits_[winner]);
      const ranked_token::bits rank = ranked_token::make(logit, winner);
      if (rank >= certain_) return winner;
      if (in_nucleus(logit, winner)) {
        certain_ = rank;
        return winner;
      }
      floor_ = rank + 1;
    }
  }

 private:
  static constexpr int bins = row_team::bins;

  /// The thread's best score from `floor_` up, if that reaches `bar`; or else one below it.
  [[nodiscard]] __device__ ranked_token::bits own_best(const noisy_score& score, float bar) const {
    ranked_token::bits best = 0;
    share_.for_each_from(ranked_token::value_of(floor_), [&](float logit, token_id token) {
      const auto zeros = static_cast<float>(__clz(static_cast<int>(score.random_bits(token))));
      if (score.with_noise(logit, fmaf(zeros, 0.6932F, 0.7F)) < bar) return;
      if (ranked_token::make(logit, token) < floor_) return;
      const float scored = score(logit, token);
      bar = fmaxf(bar, scored);
      best = max(best, ranked_token::make(scored, token));
    });
    return best;
  }

  __device__ bool in_nucleus(float winner_logit, token_id winner) {
    token_mass::units total = 0;
    token_mass::units above = 0;
    if (share_.reaches(top_k_floor_)) {
      share_.for_all([&](float logit, token_id token) {
        const token_mass::units mass = mass_(logit);
        if (logit >= top_k_floor_) total += mass;
        if (token < winner ? logit >= winner_logit : logit > winner_logit) above += mass;
      });
    }
    const token_mass::units nucleus = token_mass::nucleus(top_p_, team_.sum(total));
    return team_.sum(above) < nucleus;
  }

  /// A logit that parts the best k and their ties from the rest, by counting over ever fewer keys. The counts
  /// are small enough to be exact as floats.
  __device__ float find_top_k(int k, float bound) {
    const auto wanted = static_cast<float>(k);
    std::uint32_t low = key_of(bound);
    std::uint32_t high = key_of(largest_);
    while (low < high) {
      const int shift = max(0, __clz(bins - 1) - __clz(static_cast<int>(high - low)));
      const auto counts = team_.accumulate(
          [&](auto count) {
            share_.for_each_from(value_of_key(low), [&](float logit, token_id /*token*/) {
              count((high - min(high, key_of(logit))) >> shift);
            });
          },
          [](int /*bin*/) { return 1.0F; });
      const int bin = team_.count_bins(counts, [&](float through, int /*bin*/) { return through < wanted; });
      if (bin == bins) break;  // Fewer than k logits are above minus infinity.
      high -= static_cast<std::uint32_t>(bin) << shift;
      low = high - min(high - low, (1U << shift) - 1);
      if (team_.count_bins(counts, [&](float through, int /*bin*/) { return through == wanted; }) > 0) break;
    }
    return value_of_key(low);
  }

  /// Counts logits in equal bins, which bounds the mass on each side of every bin without an exponential for
  /// each token. Sets `certain_`, and returns a logit below which top-p keeps nothing.
  __device__ float bracket_top_p(int vocabulary) {
    const float keep = fmaxf(top_p_, 0);
    const float drop = 1 - keep;
    // The tokens below `low` together have less than a hundredth of the mass that top-p drops.
    const float low = fmaxf(top_k_floor_, mass_.logit_at(drop / (128.0F * static_cast<float>(vocabulary))));
    const float unbinned = low > top_k_floor_ ? drop / 100 : 0;
    const float width = (largest_ - low) / (bins - 2);
    certain_ = ranked_token::make(largest_, 0);
    if (!(width > 1e-30F && width < 1e30F)) return low;

    // Bin b has the logits within `reach` widths of `largest_ - b * width`, allowing for rounding. The last
    // takes those below `low` and weighs nothing, which is cheaper than a branch.
    constexpr float reach = 0.51F;
    constexpr float whole = 0x1p23F;  // Adding it leaves the nearest integer in a float's low bits.
    const float per_logit = 1 / width;
    const float halvings = mass_.halvings_over(width);
    const auto centre = [&](int bin) { return exp2f(-halvings * static_cast<float>(bin)); };
    const auto sums = team_.accumulate(
        [&](auto count) {
          if (!share_.reaches(low)) return;
          share_.for_all([&](float logit, token_id /*token*/) {
            const float bin = logit >= low ? fmaf(largest_ - logit, per_logit, whole) : whole + (bins - 1);
            count(__float_as_uint(bin) - __float_as_uint(whole));
          });
        },
        [&](int bin) { return bin < bins - 1 ? centre(bin) : 0; });

    // A token's mass is within a factor of `spread` of its bin's centre. The margin covers the rounding of
    // these sums and the truncation of the exact ones.
    const float spread = exp2f(halvings * reach);
    const float margin = 3e-5F * sums.total;
    const int kept_bins = team_.count_bins(sums, [&](float through, int bin) {
      const float before = through - centre(bin);  // At most this precedes a token of the bin.
      return ((before * spread) + margin) * drop < (((sums.total - before) / spread) - margin) * keep;
    });
    const int last_bin = team_.count_bins(sums, [&](float through, int /*bin*/) {
      return ((through / spread) - margin) * drop <
             (((sums.total - through) * spread) + margin + unbinned) * keep;
    });
    kept_mass_ = fmaxf(1, sums.total * keep);
    certain_ = ranked_token::least_with(__fmaf_ru(reach - static_cast<float>(kept_bins), width, largest_));
    return fmaxf(low, __fmaf_rd(-reach - static_cast<float>(last_bin), width, largest_));
  }

  row_team& team_;
  const T* logits_;
  logit_share<T> share_;
  float top_p_;
  float largest_ = 0;
  float top_k_floor_ = 0;
  float kept_mass_ = 1;  ///< An estimate, as a multiple of the best token's.
  token_mass mass_{0, 1};
  ranked_token::bits floor_ = 0;    ///< No token below it is kept.
  ranked_token::bits certain_ = 0;  ///< Top-p keeps every token from here up.
};

/// `Rows` has `request(row)`, which is read before the wait, `samples()` and `publish(row, sample, token)`.
template <class T, class Rows>
__global__ STAGECRAFT_TEAM_BOUNDS(sampler_tuning) void draw_kernel(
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
