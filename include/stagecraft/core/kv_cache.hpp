#pragma once

#include <cstddef>
#include <cstdint>

#include "stagecraft/core/host_device.hpp"

namespace stagecraft {

struct head_shape {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;

  [[nodiscard]] STAGECRAFT_HOST_DEVICE int group() const { return heads / kv_heads; }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int query_width() const { return heads * head_size; }
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int kv_width() const { return kv_heads * head_size; }
  /// The width of a row that holds all queries, then all keys, then all values.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE int qkv_width() const { return query_width() + (2 * kv_width()); }

  friend bool operator==(const head_shape&, const head_shape&) = default;
};

/// One layer's keys and values, each as [page][KV head][token][head_size]. The GPU reorders the elements of
/// each eight tokens; see `gpu_layout::key_index`.
struct kv_cache_view {
  void* keys = nullptr;
  void* values = nullptr;
  int kv_heads = 0;
  int head_size = 0;
  int page_tokens = 0;
  bool in_fp8 = false;  ///< Elements are rounded to E4M3, with no scale. The GPU keeps a byte for each.

  /// The element at which a head's vector starts, for the sequence whose page table is `pages`.
  [[nodiscard]] STAGECRAFT_HOST_DEVICE std::int64_t offset(const int* pages, int position,
                                                           int kv_head) const {
    const std::int64_t page = pages[position / page_tokens];
    return ((((page * kv_heads) + kv_head) * page_tokens) + (position % page_tokens)) * head_size;
  }
};

/// A part of the cache's memory with the same number of bytes for every page.
struct page_run {
  std::size_t offset = 0;
  std::size_t page_bytes = 0;

  [[nodiscard]] STAGECRAFT_HOST_DEVICE std::size_t start_of(int page) const {
    return offset + (page * page_bytes);
  }
};

}  // namespace stagecraft
