#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <type_traits>
#include <utility>

#include "stagecraft/kernels/cpu/heads.hpp"

namespace stagecraft {
namespace cpu_kernels {

/// Attention takes keys in segments at fixed positions. Each gets a softmax of its own, and the results are
/// merged in order, so a query has the same bits whether one thread does its segments or several do.
inline constexpr int segment_keys = 256;

/// A variant with its type erased.
class variant_hooks {
 public:
  template <class Variant>
  variant_hooks(const Variant& variant, float scale) : variant_(&variant), scale_(scale) {
    first_key_ = [](const void* erased, int query) {
      return first_key_of(*static_cast<const Variant*>(erased), query);
    };
    if constexpr (has_sink<Variant>)
      sink_ = [](const void* erased, int head) { return static_cast<const Variant*>(erased)->sink(head); };
    if (!changes_scores<Variant> && scale > 0) return;
    change_ = [](const void* erased, float* scores, int count, float factor, score_place place) {
      const Variant& own = *static_cast<const Variant*>(erased);
      if constexpr (std::is_same_v<Variant, alibi>) {  // The compiler would find the slope for each score.
        const float slope = own.slope(place.head);
        for (int i = 0; i < count; ++i)
          scores[i] = (scores[i] * factor) + (slope * static_cast<float>(place.key + i - place.query));
      } else {
        for (int i = 0; i < count; ++i, ++place.key) {
          place.distance = static_cast<float>(place.key - place.query);
          scores[i] = score_of(own, scores[i] * factor, place);
        }
      }
    };
  }

  [[nodiscard]] int first_key(int query) const { return first_key_(variant_, query); }

  /// In base 2.
  [[nodiscard]] float sink(int head) const {
    return sink_ != nullptr ? sink_(variant_, head) * log2e : -INFINITY;
  }

  /// Changes the raw scores of the keys from `first.key` on, and returns the factor that gives them base 2.
  float change(float* scores, int count, const score_place& first) const {
    if (change_ == nullptr) return scale_ * log2e;
    change_(variant_, scores, count, scale_, first);
    return log2e;
  }

 private:
  static constexpr float log2e = std::numbers::log2e_v<float>;

  const void* variant_;
  float scale_;
  int (*first_key_)(const void*, int);
  float (*sink_)(const void*, int) = nullptr;
  void (*change_)(const void*, float*, int, float, score_place) = nullptr;
};

/// Some tokens of one sequence, with some of their keys. Each KV head of it is a task.
struct query_block {
  int first_token;
  int tokens;
  int first_key;  ///< Starts a segment.
  int end_key;
  bool partial;  ///< The token's other segments are other blocks.
};

/// One thread's part in attention. Its rows are the query heads of one KV head, token by token. A row's
/// *record* holds its weighted sum of values, then its total weight, then the score that weighs 1.
class attention_worker {
 public:
  static constexpr int block_rows = 64;

  static int block_tokens(const head_shape& shape) { return std::max(1, block_rows / shape.group()); }
  static int record_floats(const heads_call& call) { return call.cache.head_size + half_panel; }

  /// `call.output` gets the result. If `appends`, the keys and values of `call.input` are not yet cached.
  attention_worker(const heads_call& call, bool appends, const variant_hooks& variant, const step& on,
                   carver& memory)
      : call_(call),
        variant_(variant),
        on_(on),
        math_(on.math),
        appends_(appends),
        group_(call.shape.group()),
        padded_(call.cache.head_size),
        stride_(record_floats(call)),
        heads_(call, on, memory),
        queries_{nullptr, padded_, math_.group_rows, math_.operand},
        weights_{nullptr, segment_keys, math_.group_rows, math_.operand} {
    const int rows = std::max(block_rows, group_);
    queries_.data = memory.take<std::byte>(queries_.bytes(rows));
    weights_.data = memory.take<std::byte>(weights_.bytes(1));
    scores_ = memory.take(math_.group_rows * score_stride);
    parts_ = memory.take(math_.group_rows * stride_);
    records_ = memory.take(static_cast<std::size_t>(rows) * stride_);
    softmax_ = memory.take<softmax_part>(math_.group_rows);
  }

  /// The first page of keys that a task reads.
  [[nodiscard]] const std::byte* first_keys(const query_block& block, int kv_head) const {
    const int first_seen = variant_.first_key(on_.batch.positions[block.first_token]);
    return cached(block, kv_head).keys(std::max(block.first_key, first_seen)).data;
  }

  /// A partial block leaves its records in `partials`. `following` is worth prefetching at the end.
  void attend(const query_block& block, int kv_head, float* partials, const std::byte* following) {
    const cached_head head = cached(block, kv_head);
    begin(block, kv_head);
    must_append_ = appends_;
    const int size = call_.shape.head_size;
    for (int row = 0; row < rows_; ++row) {
      if (row + rows_ahead < rows_)
        routines::expect_load(call_.input, token_of(row + rows_ahead), head_of(row + rows_ahead) * size,
                              size);
      math_.narrow(heads_.transformed(token_of(row), head_of(row)), padded_, queries_.type, queries_.at(row),
                   queries_.chunk_stride());
    }
    for (int segment = block.first_key; segment < block.end_key; segment += segment_keys) {
      for (int first_row = 0; first_row < rows_; first_row += math_.group_rows) {
        const int rows = std::min(math_.group_rows, rows_ - first_row);
        const int next = segment + segment_keys;
        if (!attend_segment(head, segment, first_row, rows,
                            next < block.end_key ? head.keys(next).data : following))
          continue;
        if (block.partial) {
          std::copy_n(parts_, rows * stride_, partials + (first_row * stride_));
        } else {
          for (int row = 0; row < rows; ++row) merge(first_row + row, parts_ + (row * stride_));
        }
      }
    }
    if (!block.partial) write();
  }

  /// Merges the records of a token's `count` partial blocks.
  void merge_partials(const query_block& first, int kv_head, const float* partials, int count) {
    begin(first, kv_head);
    for (int i = 0; i < count * group_; ++i)
      merge(i % group_, partials + (static_cast<std::size_t>(i) * stride_));
    write();
  }

 private:
  static constexpr int score_stride = segment_keys + half_panel;

  [[nodiscard]] int token_of(int row) const { return first_token_ + (row / group_); }
  [[nodiscard]] int head_of(int row) const { return first_head_ + (row % group_); }
  [[nodiscard]] int position_of(int row) const { return on_.batch.positions[token_of(row)]; }

  [[nodiscard]] cached_head cached(const query_block& block, int kv_head) const {
    return {call_.cache, on_.batch.pages_of(on_.batch.sequence_of[block.first_token]), kv_head,
            call_.input.type};
  }

  void begin(const query_block& block, int kv_head) {
    first_token_ = block.first_token;
    first_head_ = kv_head * group_;
    rows_ = block.tokens * group_;
    std::fill_n(records_, rows_ * stride_, 0.0F);
    for (int row = 0; row < rows_; ++row) {
      float* rest = records_ + (row * stride_) + padded_;
      rest[1] = variant_.sink(head_of(row));
      rest[0] = rest[1] == -INFINITY ? 0 : 1;
    }
  }

  /// Leaves the records of a group of rows in `parts_`, unless none of them sees a key of the segment.
  bool attend_segment(const cached_head& head, int segment, int first_row, int rows,
                      const std::byte* following) {
    const int last = position_of(first_row + rows - 1);
    const int first =
        std::max(segment, variant_.first_key(position_of(first_row)) / chunk_columns * chunk_columns);
    const int end = std::min(segment + segment_keys, round_up(last + 1, chunk_columns));
    if (first >= end) return false;
    // Only the first group waits for memory. Each of its products requests what the next one reads.
    const int lines = first_row == 0 ? math_.chunk_lines() : 0;
    score_keys(head, first, end, {.input = queries_.at(first_row), .rows = rows, .ahead_lines = lines});
    for (int row = 0; row < rows; ++row) softmax_[row] = weigh(first_row + row, row, first, end);
    sum_values(head, first, end, following, {.rows = rows, .ahead_lines = lines});
    for (int row = 0; row < rows; ++row) {
      float* rest = parts_ + (row * stride_) + padded_;
      std::fill_n(rest, half_panel, 0.0F);
      rest[0] = softmax_[row].total;
      rest[1] = softmax_[row].largest;
    }
    return true;
  }

  /// Calls `visit(page, first slot, end slot, next key)` for each page that holds any of these keys.
  void for_each_page(int first, int end, const auto& visit) const {
    const int page_tokens = call_.cache.page_tokens;
    for (int start = first - (first % page_tokens); start < end; start += page_tokens)
      visit(start, std::max(first - start, 0), std::min(end - start, page_tokens), start + page_tokens);
  }

  void score_keys(const cached_head& head, int first, int end, product job) {
    job.columns = padded_;
    job.row_stride = score_stride;
    for_each_page(first, end, [&](int start, int first_slot, int end_slot, int next) {
      // As late as it can be, when the page has arrived.
      if (start + end_slot > position_of(0) && std::exchange(must_append_, false))
        heads_.append(first_token_, head.kv_head);
      const packed_matrix keys = head.keys(start);
      const std::byte* ahead = next < end ? head.keys(next).data : head.values(first).data;
      for (int slot = first_slot; slot < end_slot; slot += panel_rows) {
        job.sums = scores_ + (start + slot - first);
        job.weights = keys.at(slot, 0);
        job.ahead = slot + panel_rows < end_slot ? keys.at(slot + panel_rows, 0) : ahead;
        math_.multiply(job);
      }
    });
  }

  /// Turns the scores of `row`, which is `member` in its group, into weights.
  softmax_part weigh(int row, int member, int first, int end) const {
    float* scores = scores_ + (member * score_stride);
    const int position = position_of(row);
    const int count = end - first;
    const int seen_end = std::clamp(position + 1 - first, 0, count);
    const int seen = std::clamp(variant_.first_key(position) - first, 0, seen_end);
    const float scale =
        variant_.change(scores + seen, seen_end - seen, {head_of(row), position, first + seen, 0});
    std::fill(scores, scores + seen, -INFINITY);
    std::fill(scores + seen_end, scores + count, -INFINITY);
    return math_.exponentiate(scores, count, scale, weights_.type, weights_.at(member),
                              weights_.chunk_stride());
  }

  void sum_values(const cached_head& head, int first, int end, const std::byte* following,
                  product job) const {
    job.row_stride = stride_;
    for_each_page(first, end, [&](int start, int first_slot, int end_slot, int next) {
      const packed_matrix values = head.values(start);
      const std::byte* ahead = next < end ? head.values(next).data : following;
      job.input = weights_.at(0, start + first_slot - first);
      job.columns = end_slot - first_slot;
      for (int element = 0; element < padded_; element += panel_rows) {
        job.weights = values.at(element, first_slot);
        job.ahead = element + panel_rows < padded_ ? values.at(element + panel_rows, first_slot) : ahead;
        job.sums = parts_ + element;
        math_.multiply(job);
      }
      job.resume = true;
    });
  }

  void merge(int row, const float* part) const {
    if (part[padded_] == 0) return;
    float* record = records_ + (row * stride_);
    const float before = record[padded_ + 1];
    const float added = part[padded_ + 1];
    const bool rises = added > before;
    const float factor = before == -INFINITY ? 0 : std::exp2(rises ? before - added : added - before);
    math_.blend(record, rises ? factor : 1, part, rises ? 1 : factor, stride_);
    record[padded_ + 1] = rises ? added : before;
  }

  void write() const {
    const int size = call_.shape.head_size;
    for (int row = 0; row < rows_; ++row) {
      if (row + rows_ahead < rows_)
        routines::expect_store(call_.output, token_of(row + rows_ahead), head_of(row + rows_ahead) * size,
                               size);
      float* record = records_ + (row * stride_);
      if (record[padded_] != 0) math_.blend(record, 1 / record[padded_], record, 0, size);
      math_.store(record, size, call_.output, token_of(row), head_of(row) * size);
    }
  }

  const heads_call& call_;
  const variant_hooks& variant_;
  const step& on_;
  const routines& math_;
  bool appends_;
  int group_;
  int padded_;
  int stride_;
  head_worker heads_;
  packed_rows queries_;
  packed_rows weights_;
  float* scores_;
  float* parts_;
  float* records_;
  softmax_part* softmax_;
  bool must_append_ = false;
  int first_token_ = 0;
  int first_head_ = 0;
  int rows_ = 0;
};

/// Calls `add(block)` for the blocks of a batch. Each segment of a lone token is a block.
inline void cut_queries(const head_shape& shape, const variant_hooks& variant, const batch_view& batch,
                        const auto& add) {
  for (int sequence = 0; sequence < batch.sequences; ++sequence) {
    const int first = batch.first_token[sequence];
    const int count = batch.first_token[sequence + 1] - first;
    const int step = attention_worker::block_tokens(shape);
    // The last tokens see the most keys, and go first.
    for (int token = first + ((count - 1) / step * step); token >= first; token -= step) {
      const int tokens = std::min(step, first + count - token);
      const int first_key = variant.first_key(batch.positions[token]) / segment_keys * segment_keys;
      const int end_key = batch.positions[token] + tokens;
      if (count > 1 || end_key - first_key <= segment_keys) {
        add(query_block{token, tokens, first_key, end_key, false});
        continue;
      }
      for (int key = first_key; key < end_key; key += segment_keys)
        add(query_block{token, 1, key, std::min(key + segment_keys, end_key), true});
    }
  }
}

inline void attend(const heads_call& call, bool appends, const variant_hooks& variant, const step& on) {
  on.shared.angles.prepare(call.transform.rotary, call.shape.head_size, on.batch, on.shared.pool);
  int count = 0;
  bool any_partial = false;
  cut_queries(call.shape, variant, on.batch, [&](const query_block& block) {
    ++count;
    any_partial = any_partial || block.partial;
  });
  const int tasks = count * call.shape.kv_heads;
  const std::size_t task_floats =
      any_partial ? call.shape.group() * attention_worker::record_floats(call) : 0;
  const std::size_t partial_bytes = sizeof(float) * task_floats * tasks;
  std::byte* shared = on.shared.for_kernel.reserve(partial_bytes + (sizeof(query_block) * count));
  auto* const partials = reinterpret_cast<float*>(shared);
  auto* const blocks = reinterpret_cast<query_block*>(shared + partial_bytes);
  query_block* next = blocks;
  cut_queries(call.shape, variant, on.batch, [&](const query_block& block) { *next++ = block; });

  // Lone tokens read the cache once, and fastest in its own order. Blocks of a prompt reuse one head's keys.
  const auto place_of = [&, heads = call.shape.kv_heads](int task) {
    return on.batch.tokens == on.batch.sequences ? std::pair(task / heads, task % heads)
                                                 : std::pair(task % count, task / count);
  };
  const auto partials_of = [&](std::size_t block, int kv_head) {
    return partials + (((kv_head * count) + block) * task_floats);
  };
  on.parallel(tasks, [&](carver& memory) {
    return [&, worker = attention_worker(call, appends, variant, on, memory)](int task) mutable {
      const auto [block, kv_head] = place_of(task);
      const auto [next_block, next_head] = place_of(std::min(task + 1, tasks - 1));
      worker.attend(blocks[block], kv_head, partials_of(block, kv_head),
                    worker.first_keys(blocks[next_block], next_head));
    };
  });
  if (!any_partial) return;
  on.parallel(on.batch.sequences * call.shape.kv_heads, [&](carver& memory) {
    return [&, worker = attention_worker(call, appends, variant, on, memory)](int task) mutable {
      const int kv_head = task / on.batch.sequences;
      const auto is_own = [&, token =
                                  on.batch.first_token[task % on.batch.sequences]](const query_block& block) {
        return block.partial && block.first_token == token;
      };
      query_block* first = std::find_if(blocks, blocks + count, is_own);
      const auto own = static_cast<int>(std::find_if_not(first, blocks + count, is_own) - first);
      if (own > 0) worker.merge_partials(*first, kv_head, partials_of(first - blocks, kv_head), own);
    };
  });
}

template <class Variant>
void attend(const attention_call<Variant>& call, const head_transform* transform, const step& on) {
  heads_call heads{call.input, call.shape, transform != nullptr ? *transform : head_transform{}, call.cache};
  // A lone token's task can append its key, which no other task needs.
  const bool lone_tokens = on.batch.tokens == on.batch.sequences;
  if (transform != nullptr && !lone_tokens) transform_heads(heads, on);
  heads.output = call.output;
  attend(heads, transform != nullptr && lone_tokens, variant_hooks(call.variant, call.score_scale()), on);
}

inline void check_cache(const head_shape& shape, const kv_cache_view& cache) {
  require_head_ratio("attention", shape);
  require(
      cache.head_size == round_up(shape.head_size, chunk_columns) && cache.page_tokens % chunk_columns == 0,
      "attention: the cache has heads of {} and pages of {}; the CPU needs {}, and a multiple of {}",
      cache.head_size, cache.page_tokens, round_up(shape.head_size, chunk_columns), chunk_columns);
}

}  // namespace cpu_kernels

template <class Variant>
auto kernel_for(cpu /*backend*/, const attention_call<Variant>& given) {
  cpu_kernels::check_cache(given.shape, given.cache);
  return [](const attention_call<Variant>& call, const cpu::step& on) {
    cpu_kernels::attend(call, nullptr, on);
  };
}

template <class Variant>
auto kernel_for(cpu /*backend*/, const decode_attention_call<Variant>& given) {
  cpu_kernels::check_cache(given.shape, given.cache);
  return [](const decode_attention_call<Variant>& call, const cpu::step& on) {
    cpu_kernels::attend(call, &call.transform, on);
  };
}

}  // namespace stagecraft
