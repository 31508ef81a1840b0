#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "stagecraft/kernels/common/attention_calls.hpp"
#include "stagecraft/kernels/cpu/norm.hpp"

namespace stagecraft {
namespace cpu_kernels {

/// One head of one sequence in the cache, whose `head_size` is padded to whole chunks.
struct cached_head {
  const kv_cache_view& cache;
  const int* pages;
  int kv_head;
  element_type type;

  /// Of the page that holds `position`.
  [[nodiscard]] packed_matrix keys(int position) const {
    return {page(cache.keys, position), cache.head_size, type};
  }
  [[nodiscard]] packed_matrix values(int position) const {
    return {page(cache.values, position), cache.page_tokens, type};
  }

 private:
  [[nodiscard]] std::byte* page(void* pool, int position) const {
    return static_cast<std::byte*>(pool) +
           (cache.offset(pages, position - (position % cache.page_tokens), kv_head) * size_of(type));
  }
};

/// One thread's means to transform heads and append them to the cache.
class head_worker {
 public:
  head_worker(const heads_call& call, const step& on, carver& memory)
      : call_(call),
        on_(on),
        size_(call.shape.head_size),
        query_norm_(norm_with(call.transform.query_norm), size_, on.math.weights, memory),
        key_norm_(norm_with(call.transform.key_norm), size_, on.math.weights, memory),
        values_(memory.take(size_)),
        partners_(memory.take(size_)),
        stored_(memory.take<std::byte>(sizeof(float) * size_)) {}

  /// Head `head` of a row of queries and keys, transformed and padded. It lasts until the next call.
  const float* transformed(int token, int head) {
    const routines& math = on_.math;
    math.load(call_.input, token, head * size_, size_, values_);
    (head < call_.shape.heads ? query_norm_ : key_norm_)(math, values_);
    const rotation& by = call_.transform.rotary;
    if (by.pairs == 0) return values_;
    if (by.interleaved) {
      for (int i = 0; i < 2 * by.pairs; ++i) partners_[i] = values_[i ^ 1];
    } else {
      std::copy_n(values_ + by.pairs, by.pairs, partners_);
      std::copy_n(values_, by.pairs, partners_ + by.pairs);
    }
    std::fill(partners_ + (2 * by.pairs), partners_ + round_up(2 * by.pairs, chunk_columns), 0.0F);
    const angle_table& angles = on_.shared.angles;
    math.rotate(values_, partners_, angles.cosines(token), angles.sines(token), 2 * by.pairs,
                call_.input.type);
    return values_;
  }

  void append(int token, int kv_head) { append(token, kv_head, transformed(token, key_head(kv_head))); }

  /// Does all of the call for one token's KV head and its group of queries.
  void write(int token, int kv_head) {
    const tensor& output = call_.output;
    const int group = call_.shape.group();
    for (int head = kv_head * group; output.width > 0 && head < (kv_head + 1) * group; ++head)
      on_.math.store(transformed(token, head), size_, output, token, head * size_);
    const float* key = transformed(token, key_head(kv_head));
    if (call_.cache.keys != nullptr) append(token, kv_head, key);
    if (output.width <= call_.shape.query_width()) return;
    on_.math.store(key, size_, output, token, key_head(kv_head) * size_);
    const int value = value_head(kv_head) * size_;
    std::memmove(routines::address(output, token, value), routines::address(call_.input, token, value),
                 size_of(output.type) * size_);
  }

  [[gnu::always_inline]] void expect(int token, int kv_head) const {
    routines::expect_load(call_.input, token, key_head(kv_head) * size_, size_);
    routines::expect_load(call_.input, token, value_head(kv_head) * size_, size_);
  }

 private:
  [[nodiscard]] norm_settings norm_with(const void* weight) const {
    return {
        .weight = weight, .epsilon = call_.transform.epsilon, .weight_offset = call_.transform.weight_offset};
  }
  [[nodiscard]] int key_head(int kv_head) const { return call_.shape.heads + kv_head; }
  [[nodiscard]] int value_head(int kv_head) const { return key_head(kv_head) + call_.shape.kv_heads; }

  /// Appends a token's value, and its `key`, which is padded.
  void append(int token, int kv_head, const float* key) const {
    const batch_view& batch = on_.batch;
    const int sequence = batch.sequence_of[token];
    const int position = batch.positions[token];
    const int slot = position % call_.cache.page_tokens;
    const element_type type = call_.input.type;
    const cached_head head{call_.cache, batch.pages_of(sequence), kv_head, type};
    on_.math.narrow(key, call_.cache.head_size, type, stored_, size_of(type) * chunk_columns);
    head.keys(position).set_row(slot, 0, call_.cache.head_size, stored_);
    const packed_matrix values = head.values(position);
    values.set_column(slot, 0, size_, routines::address(call_.input, token, value_head(kv_head) * size_));
    // Attention multiplies whole chunks of values, and 0 times what was there before could be NaN.
    const int in_chunk = position % chunk_columns;
    if (token + 1 == batch.first_token[sequence + 1] && token - in_chunk >= batch.first_token[sequence])
      values.clear_rest_of_chunk(slot + 1, size_);
  }

  const heads_call& call_;
  const step& on_;
  int size_;
  row_normaliser query_norm_;
  row_normaliser key_norm_;
  float* values_;
  float* partners_;
  std::byte* stored_;
};

/// `output` may also be only as wide as the queries, or have no width.
inline void transform_heads(const heads_call& call, const step& on) {
  on.shared.angles.prepare(call.transform.rotary, call.shape.head_size, on.batch, on.shared.pool);
  // Neighbouring tokens share lines of the cache, so they stay with one thread.
  const int runs = ceil_div(on.batch.tokens, chunk_columns);
  on.parallel(call.shape.kv_heads * runs, [&](carver& memory) {
    return [&, worker = head_worker(call, on, memory)](int task) mutable {
      const int first = task % runs * chunk_columns;
      const int end = std::min(first + chunk_columns, on.batch.tokens);
      for (int token = first; token < end; ++token) {
        if (token + rows_ahead < end) worker.expect(token + rows_ahead, task / runs);
        worker.write(token, task / runs);
      }
    };
  });
}

}  // namespace cpu_kernels

inline auto kernel_for(cpu /*backend*/, const heads_call& /*call*/) { return &cpu_kernels::transform_heads; }

}  // namespace stagecraft
