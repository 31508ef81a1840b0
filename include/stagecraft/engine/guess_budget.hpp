#pragma once

#include <algorithm>

namespace stagecraft {

/// Says how many guesses are worth checking for one sequence, from how its recent ones fared.
class guess_budget {
 public:
  /// The number, up to `most`, that gives the most tokens for the time, if a guess costs `cost` steps. While
  /// that is none, it still tries one now and then. Call it once a step.
  int choose(int most, double cost) {
    const double chance = kept_ / judged_;
    int count = 0;
    double tokens = 1;
    // One more pays if it adds tokens at a higher rate than the step has without it.
    for (double reached = chance; count < most && reached * (1 + (count * cost)) > cost * tokens; ++count) {
      tokens += reached;
      reached *= chance;
    }
    is_trial_ = count == 0;
    if (!is_trial_) return count;
    rest_ = std::max(rest_ - 1, 0);
    return rest_ == 0 && cost < 1 ? std::min(most, 1) : 0;
  }

  /// Guesses after a wrong one tell nothing.
  void record(int guesses, int kept) {
    const bool missed = kept < guesses;
    kept_ = (kept_ * memory) + kept;
    judged_ = (judged_ * memory) + kept + (missed ? 1 : 0);
    pause_ = is_trial_ && missed ? std::min(2 * pause_, longest_pause) : shortest_pause;
    rest_ = missed ? pause_ : 0;
  }

 private:
  static constexpr double memory = 0.8;  ///< The weight of a step beside the next.
  static constexpr int shortest_pause = 4;
  static constexpr int longest_pause = 64;

  double kept_ = 1;
  double judged_ = 1.5;
  bool is_trial_ = false;
  int pause_ = shortest_pause;
  int rest_ = 0;  ///< Steps until the next trial.
};

}  // namespace stagecraft
