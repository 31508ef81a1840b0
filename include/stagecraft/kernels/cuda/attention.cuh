#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "stagecraft/kernels/cuda/heads.cuh"
#include "stagecraft/kernels/cuda/hopper_attention.cuh"
#include "stagecraft/kernels/cuda/split_attention.cuh"
#include "stagecraft/kernels/cuda/warp_attention.cuh"

/// Attention over a paged cache and a ragged batch, on the caller's memory and stream. `transform_heads`, in
/// heads.cuh, fills the cache. See docs/attention.md.
namespace stagecraft {
namespace cuda_kernels {

template <class T, int HeadSize, class Cached = T, class Variant>
void check_attention(const attention_call<Variant>& call, const batch_view& batch, int input_width) {
  static_assert(HeadSize % 16 == 0 && HeadSize > 0 && HeadSize <= 256,
                "stagecraft: a head size is a multiple of 16 up to 256");
  const head_shape& shape = call.shape;
  require_head_ratio("attention", shape);
  require(shape.head_size == HeadSize, "attention: head_dim is {}; this kernel is for {}", shape.head_size,
          HeadSize);
  require_cache_fits(call.cache, shape);
  require(call.cache.in_fp8 == is_fp8<Cached>, "attention: this kernel is for a cache {} FP8",
          is_fp8<Cached> ? "in" : "that is not in");
  require(call.scale >= 0, "attention: the scale is {}; it must not be negative", call.scale);
  require(call.counters != nullptr && call.partials != nullptr,
          "attention: the call has no partials or no counters");
  require(shape.group() <= 4096, "attention: {} query heads share a KV head; the limit is 4096",
          shape.group());
  require(batch.sequences <= 65535, "attention: {} sequences; the limit is 65535", batch.sequences);
  require(std::int64_t{batch.tokens} * shape.heads < (1 << 30),
          "attention: {} tokens of {} heads are more than the limit of 2^30 queries", batch.tokens,
          shape.heads);
  require_rows<T>("attention", call.input, input_width);
  require_rows<T>("attention", call.output, shape.query_width());
}

template <class T, int HeadSize, class Cached = T, class Variant>
void attend(const attention_call<Variant>& call, const batch_view& batch, launcher& queue) {
  check_attention<T, HeadSize, Cached>(call, batch, call.shape.query_width());
  if (batch.tokens == 0) return;
  if (batch.longest_chunk > 1 && launch_hopper_attention<T, HeadSize, Cached>(call, batch, queue)) return;
  launch_split_attention<T, HeadSize, Cached>(decode_attention_call<Variant>{call}, false, batch, queue);
}

/// It reads the older keys and values before it waits, so a chain must be broken after they are appended.
template <class T, int HeadSize, class Cached = T, class Variant>
void attend(const decode_attention_call<Variant>& call, const batch_view& batch, launcher& queue) {
  check_attention<T, HeadSize, Cached>(call, batch, call.shape.qkv_width());
  require_transform_fits(call.transform, call.shape);
  require(batch.tokens == batch.sequences, "decode_attention: {} sequences have {} new tokens",
          batch.sequences, batch.tokens);
  if (batch.tokens == 0) return;
  if constexpr (is_fp8<Cached> && HeadSize <= 128) {
    // The transformed queries wait in the output, which must have no other columns.
    if (call.output.width == call.shape.query_width() &&
        warp_attention_tuning::pays(call.shape, batch, queue.processors()) &&
        has_warp_attention<T, HeadSize, Variant>(call, queue)) {
      transform_heads<T>({call.input, call.shape, call.transform, call.cache, call.output}, batch, queue);
      attention_call<Variant> transformed = call;
      transformed.input = call.output;
      return launch_warp_attention<T, HeadSize>(transformed, batch, queue);
    }
  }
  launch_split_attention<T, HeadSize, Cached>(call, true, batch, queue);
}

/// The `attend` for a call's element type and head size. Throws, listing `Sizes`, if it is none of them.
template <class Backend = cuda, class Call, int... Sizes>
auto find_attention(const Call& call, std::integer_sequence<int, Sizes...> /*sizes*/) {
  using function = void (*)(const Call&, const batch_view&, launcher&);
  const function found = for_type<Backend>(call.input.type, [&]<class T>(T) {
    function match = nullptr;
    const auto consider = [&]<int Size>(std::integral_constant<int, Size>) {
      if (call.shape.head_size != Size) return;
      match = &attend<T, Size>;
      if constexpr (Backend::has_fp8_cache && Size % 64 == 0) {
        if (call.cache.in_fp8) match = &attend<T, Size, cached_fp8>;
      } else {
        require(!call.cache.in_fp8,
                "attention: this build has no FP8 cache for a head_dim of {}; it takes a multiple of 64, and "
                "has_fp8_cache",
                Size);
      }
    };
    (consider(std::integral_constant<int, Sizes>{}), ...);
    return match;
  });
  require(found != nullptr, "attention: head_dim is {}; this build has {}", call.shape.head_size,
          fmt::join({Sizes...}, ", "));
  return found;
}

}  // namespace cuda_kernels

template <std::derived_from<cuda> Backend, class Call>
  requires std::derived_from<Call, attention_call<decltype(Call::variant)>>
auto kernel_for(Backend /*backend*/, const Call& call) {
  const auto launch = cuda_kernels::find_attention<Backend>(call, typename Backend::head_sizes{});
  return [launch](const Call& bound, const cuda_kernels::step& on) { launch(bound, on.batch, *on.queue); };
}

}  // namespace stagecraft
