#pragma once

#include <cmath>
#include <concepts>

#include "stagecraft/core/host_device.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft {

/// Which score a variant is asked about. `query` and `key` are positions in their sequence.
struct score_place {
  int head;
  int query;
  int key;
  float distance;  ///< key - query, which kernels can give more cheaply than a conversion.
};

// A variant of attention is a struct with any of three host-and-device hooks.

/// `score(scaled, place)` changes a score after it is scaled and before it is masked. It may return minus
/// infinity; a query that then sees no key gets zeros.
template <class Variant>
concept changes_scores = requires(const Variant& variant, score_place place) {
  { variant.score(0.0F, place) } -> std::same_as<float>;
};

/// `first_key(query)` hides the keys before it, and must not fall as the query rises. The GPU still reads
/// back to a multiple of 128, so pages must stay valid, and values finite, that far.
template <class Variant>
concept hides_old_keys = requires(const Variant& variant) {
  { variant.first_key(0) } -> std::same_as<int>;
};

/// `sink(head)` is one more score in the softmax, which has no value.
template <class Variant>
concept has_sink = requires(const Variant& variant) {
  { variant.sink(0) } -> std::same_as<float>;
};

template <class Variant>
STAGECRAFT_HOST_DEVICE float score_of([[maybe_unused]] const Variant& variant, float scaled,
                                      [[maybe_unused]] const score_place& place) {
  if constexpr (changes_scores<Variant>) {
    return variant.score(scaled, place);
  } else {
    return scaled;
  }
}

template <class Variant>
STAGECRAFT_HOST_DEVICE int first_key_of([[maybe_unused]] const Variant& variant, [[maybe_unused]] int query) {
  if constexpr (hides_old_keys<Variant>) {
    const int first = variant.first_key(query);
    return first < 0 ? 0 : (first > query ? query : first);
  } else {
    return 0;
  }
}

/// A tensor rank numbers its heads from 0. `start_at_head(first)`, on the host, says which of the model's
/// that is. A variant whose hooks are given a head cannot be split without it.
template <class Variant>
void start_at_head([[maybe_unused]] Variant& variant, [[maybe_unused]] int first) {
  if constexpr (requires { variant.start_at_head(first); }) {
    variant.start_at_head(first);
  } else if constexpr (changes_scores<Variant> || has_sink<Variant>) {
    fail("attention cannot be split among tensor ranks: its variant has no start_at_head(int)");
  }
}

struct causal {};

/// A query sees `size` keys, its own included.
class sliding_window {
 public:
  static constexpr int unlimited = 1 << 30;  ///< No context is longer.

  explicit sliding_window(int size) : size_(size) {
    require(size > 0, "sliding_window: the size is {}; it must be above 0", size);
  }

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int first_key(int query) const { return query - size_ + 1; }
  [[nodiscard]] bool is_unlimited() const { return size_ >= unlimited; }

 private:
  int size_;
};

/// cap * tanh(score / cap)
class soft_cap {
 public:
  explicit soft_cap(float cap) : cap_(cap), inverse_(1 / cap) {
    require(cap > 0 && std::isfinite(cap), "soft_cap: the cap is {}; it must be above 0", cap);
  }

  [[nodiscard]] STAGECRAFT_HOST_DEVICE float score(float scaled, const score_place& /*place*/) const {
    float bent = scaled * inverse_;
#ifdef __CUDA_ARCH__
    asm("tanh.approx.f32 %0, %0;" : "+f"(bent));  // Good to 11 bits, as a score in fp16 is.
#else
    bent = std::tanh(bent);
#endif
    return cap_ * bent;
  }
  void start_at_head(int /*first*/) {}

 private:
  float cap_;
  float inverse_;
};

/// Adds slope * (key - query), with the slopes of "Train Short, Test Long" (Press, Smith and Lewis),
/// times `factor`.
class alibi {
 public:
  explicit alibi(int heads, float bias_max = 8, float factor = 1) : log_factor_(std::log2(factor)) {
    while (power_ * 2 <= heads) power_ *= 2;
    step_ = -bias_max / static_cast<float>(2 * power_);
    high_steps_ = static_cast<float>(1 - (2 * power_));
  }

  [[nodiscard]] STAGECRAFT_HOST_DEVICE float slope(int head) const {
    const float steps = fmaf(2, static_cast<float>(head), head < power_ ? low_steps_ : high_steps_);
    return exp2f(fmaf(step_, steps, log_factor_));
  }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE float score(float scaled, const score_place& place) const {
    return fmaf(slope(place.head), place.distance, scaled);
  }
  void start_at_head(int first) {
    power_ -= first;
    low_steps_ += static_cast<float>(2 * first);
    high_steps_ += static_cast<float>(2 * first);
  }

 private:
  int power_ = 1;  ///< The largest power of two up to the number of heads, counted from head 0.
  /// What head 0 has, below that power and from it on. Adding its number in the kernel would cost a register.
  float low_steps_ = 2;
  float high_steps_ = 0;
  float step_ = 0;
  float log_factor_;
};

/// A learned, unscaled score for each query head, in the back end's memory.
struct sinks {
  const float* scores = nullptr;

  [[nodiscard]] STAGECRAFT_HOST_DEVICE float sink(int head) const { return scores[head]; }
  void start_at_head(int first) { scores = scores == nullptr ? nullptr : scores + first; }
};

/// Two variants at once; `first` changes a score before `second` does. At most one may have a sink.
template <class First, class Second>
struct both {
  static_assert(!(has_sink<First> && has_sink<Second>), "stagecraft: only one variant may have a sink");
  First first;
  Second second;

  [[nodiscard]] STAGECRAFT_HOST_DEVICE float score(float scaled, const score_place& place) const
    requires(changes_scores<First> || changes_scores<Second>)
  {
    return score_of(second, score_of(first, scaled, place), place);
  }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int first_key(int query) const
    requires(hides_old_keys<First> || hides_old_keys<Second>)
  {
    const int a = first_key_of(first, query);
    const int b = first_key_of(second, query);
    return a > b ? a : b;
  }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE float sink(int head) const
    requires(has_sink<First> || has_sink<Second>)
  {
    if constexpr (has_sink<First>) {
      return first.sink(head);
    } else {
      return second.sink(head);
    }
  }
  void start_at_head(int head) {
    stagecraft::start_at_head(first, head);
    stagecraft::start_at_head(second, head);
  }
};

template <class First, class Second>
both(First, Second) -> both<First, Second>;

}  // namespace stagecraft
