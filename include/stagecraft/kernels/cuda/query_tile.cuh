#pragma once

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/kv_cache.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/softmax.cuh"

namespace stagecraft::cuda_kernels {

/// Each sequence has a range of places for its tiles, which starts at a function of its first token alone and
/// may have one to spare.
STAGECRAFT_HOST_DEVICE inline int first_place(int first_token, int sequence, int group, int tile_queries) {
  return static_cast<int>(static_cast<unsigned>(first_token * group) / tile_queries) + sequence;
}

/// Some of the queries of one sequence that share a KV head. They are numbered token by token, and within a
/// token by head, so that a tile reads each key once for the whole group.
struct query_tile {
  int sequence;
  int kv_head;
  int group;
  int first_query;
  int count;  ///< 0 or less if the tile is past the sequence's end.
  int first_token;
  int first_position;
  int length;     ///< Of the sequence, with its new tokens.
  int first_key;  ///< The start of the first key tile that a query sees.
  int end_key;
  int tokens_before;  ///< `first_query` is tokens_before * group + heads_before.
  int heads_before;
  unsigned inverse_group;  ///< 2^31 / group, rounded up, to divide by.

  /// Tile 0 holds the last queries, which have the most keys.
  template <class Variant>
  __device__ static query_tile make(const batch_view& batch, const head_shape& shape, const Variant& variant,
                                    int key_tile, int sequence, int kv_head, int index, int size) {
    query_tile tile{};
    tile.sequence = sequence;
    tile.kv_head = kv_head;
    tile.group = shape.group();
    tile.first_token = batch.first_token[sequence];
    const int tokens = batch.first_token[sequence + 1] - tile.first_token;
    tile.first_query = (ceil_div(tokens * tile.group, size) - 1 - index) * size;
    if (tile.first_query < 0) return tile;
    tile.tokens_before = tile.first_query / tile.group;
    tile.heads_before = tile.first_query % tile.group;
    tile.inverse_group = (0x80000000U / tile.group) + 1;
    tile.count = min(size, (tokens * tile.group) - tile.first_query);
    tile.first_position = batch.positions[tile.first_token];
    tile.length = tile.first_position + tokens;
    tile.first_key = first_key_of(variant, tile.first_position + tile.token_of(0)) / key_tile * key_tile;
    tile.end_key = tile.first_position + tile.token_of(size) + 1;
    return tile;
  }

  /// The tile whose `index` is its place times the KV heads, plus its own head.
  template <class Variant>
  __device__ static query_tile at(const batch_view& batch, const head_shape& shape, const Variant& variant,
                                  int key_tile, int index, int size) {
    const auto start_of = [&](int sequence) {
      return first_place(batch.first_token[sequence], sequence, shape.group(), size);
    };
    const int place = index / shape.kv_heads;
    int sequence = 0;
    for (int step = 1 << (31 - __clz(batch.sequences)); step > 0; step /= 2) {
      if (sequence + step < batch.sequences && start_of(sequence + step) <= place) sequence += step;
    }
    return make(batch, shape, variant, key_tile, sequence, index % shape.kv_heads, place - start_of(sequence),
                size);
  }

  // A row past the last repeats it.
  [[nodiscard]] __device__ int token_of(int row) const {
    return tokens_before +
           static_cast<int>(__umulhi(2 * (heads_before + min(row, count - 1)), inverse_group));
  }
  [[nodiscard]] __device__ int head_of(int row) const {
    return first_query + min(row, count - 1) + ((kv_head - token_of(row)) * group);
  }

  template <class T, int HeadSize>
  [[nodiscard]] __device__ T* address(const tensor& values, int row) const {
    return values.row<T>(first_token + token_of(row)) + (head_of(row) * HeadSize);
  }

  /// This lane's queries, in the warp whose rows start at `first_row`.
  [[nodiscard]] __device__ lane_queries of_lane(int first_row) const {
    const int row = first_row + (lane_index() / 4);
    return {{head_of(row), head_of(row + 8)},
            {first_position + token_of(row), first_position + token_of(row + 8)}};
  }

  /// One warp starts copying eight rows to shared memory, in the keys' layout.
  template <int HeadSize, class T>
  __device__ void request(T* target, const tensor& input, int first_row) const {
    const T* source = address<T, HeadSize>(input, first_row + (lane_index() % 8)) + (lane_index() / 8 * 8);
#pragma unroll
    for (int column = 0; column < HeadSize; column += 32) {
      if (column + (lane_index() / 8 * 8) < HeadSize)
        copy_async(target + (column * 8) + (lane_index() * 8), source + column);
    }
  }
};

}  // namespace stagecraft::cuda_kernels
