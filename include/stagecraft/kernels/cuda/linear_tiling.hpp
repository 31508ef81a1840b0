#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "stagecraft/kernels/common/gpu_layout.hpp"

namespace stagecraft::cuda_kernels {

/// The tails that have code of their own. `residual` includes doing nothing.
enum class tail_kind : std::uint8_t { residual, silu_gate, logits, other };

/// Runs in the device's memory, each of which takes the place of a tile of tokens. Null for a plain linear.
struct run_list {
  const gpu_layout::token_run* runs = nullptr;
  const int* count = nullptr;
  int most = 0;  ///< A bound on the count.
  int longest = 0;
  int tiles_each = 0;  ///< From one matrix to the next.
};

/// How `hopper_linear` divides a product. No choice here changes a bit of the result.
struct tile_choice {
  int width = 0;        ///< The tokens of a tile.
  int groups = 2;       ///< A tile has 64 rows for each.
  int split = 1;        ///< Blocks that take turns at one tile's slices. Then each block has just one tile.
  bool pairs = false;   ///< Two blocks work on the same tokens, and each fetches half of them for both.
  bool halved = false;  ///< A block leaves half of its processor's memory to another.

  STAGECRAFT_HOST_DEVICE static constexpr bool is_narrow(int width) { return width <= 64; }
};

/// All that follows from a choice, so that the kernel need not work it out.
struct linear_tiling : tile_choice {
  static constexpr int most_stages = 16;

  tail_kind tail;
  int tokens;
  int together;  ///< Of the weight's chunks that count as one here: two with FP8 inputs.
  int chunks;
  int slice_chunks;
  gpu_layout::chunk_form form;
  int code_bytes = together * form.code_bytes;  ///< Of a warp's chunk.
  int cluster = pairs ? 2 : split;
  int cluster_shift = std::countr_zero(static_cast<unsigned>(cluster));
  int row_tiles;  ///< A pair's two count as one.
  int token_tiles = ceil_div(tokens, width);
  int tiles = row_tiles * token_tiles;
  /// Tiles of tokens that pass through all the rows together, so that their inputs stay in the L2 cache.
  int band = ceil_div(token_tiles, ceil_div(token_tiles, 16));
  int waves;
  int blocks = ceil_div(tiles, waves) * cluster;

  int owned_tokens = std::max(8, width / split);  ///< Those that a block of a split finishes.
  int staging_bytes =
      tail == tail_kind::other
          ? width * 128
          : round_up(owned_tokens, tail == tail_kind::silu_gate ? 32 : 16) *
                (tail == tail_kind::logits ? 256
                                           : (tail == tail_kind::residual ? 128 : 64));  ///< For each group.
  int inbox_bytes = split > 1 ? groups * owned_tokens * split * 256 : 0;
  int fetched_bytes = (width * 128) + (groups * 4 * (code_bytes + form.record_bytes));  ///< For a stage.
  int stage_bytes = round_up(fetched_bytes, 1024);
  int stages = 0;
  run_list runs;  ///< Only with no cluster, and the tail `other`.

  linear_tiling(const tile_choice& choice, tail_kind kind, const weight_view& weight, int count,
                int processors, int shared_limit)
      : tile_choice(choice),
        tail(kind),
        tokens(count),
        together(gpu_layout::takes_fp8_inputs(weight.coding, weight.columns) ? 2 : 1),
        chunks(ceil_div(gpu_layout::chunks_of(weight.columns), together)),
        // With FP8 inputs, a slice has one scale.
        slice_chunks(together == 2 && weight.coding.group > 0 ? weight.coding.group / gpu_layout::fp8_columns
                                                              : ceil_div(chunks, gpu_layout::slices)),
        form(weight),
        row_tiles(ceil_div(weight.rows, groups * (pairs ? 128 : 64))),
        waves(split > 1 ? 1 : ceil_div(tiles, processors / cluster)) {
    const int room = (halved ? (shared_limit - 1024) / 2 : shared_limit) - 1024 - shared_bytes();
    stages = std::min({most_stages, room / stage_bytes,
                       std::max(2, waves * slice_chunks * std::max(slices(), gpu_layout::slices) / split)});
  }

  [[nodiscard]] int slices() const { return ceil_div(chunks, slice_chunks); }

  [[nodiscard]] int shared_bytes() const {
    return (stages * stage_bytes) + (groups * staging_bytes) + inbox_bytes;
  }

  /// Roughly how long it takes. The figures are fitted to chained launches of the four timed models' weights
  /// on Hopper, from 32 to 4,096 tokens; the choice that they rank first is on average 2% slower than the
  /// best.
  [[nodiscard]] float nanoseconds(const weight_view& weight, int processors) const {
    const auto sharing = static_cast<float>(ceil_div(blocks, processors));
    const auto products = static_cast<float>(width * groups) * sharing;
    const int fetched_rows = (pairs ? width / 2 : width) + (groups * code_bytes / 32);
    // Unpacking hides only in part under the products, and not at all under those of its own group.
    const bool unpacks = weight.coding.format != nullptr && together == 1;
    const float unpacking = unpacks ? (is_narrow(width) ? 70 : 15) * static_cast<float>(groups) * sharing : 0;
    const float alone = unpacks ? 120 + (1.44F * static_cast<float>(width)) : 0;
    const int own_chunks = waves * chunks / split;
    const float chunk =
        std::max({(1.44F * products) + unpacking, alone, 1.16F * static_cast<float>(fetched_rows) * sharing,
                  own_chunks > stages ? 1090.0F / static_cast<float>(stages) : 0});
    const int exchanges = split > 1 ? gpu_layout::slices / split : 0;
    const float work = (static_cast<float>(own_chunks) * chunk) +
                       (static_cast<float>(exchanges) * (280 + (7.2F * products))) +
                       (8.3F * static_cast<float>(waves * width));
    const float reading = static_cast<float>(weight.rows) * static_cast<float>(weight.columns) / 1500 *
                          static_cast<float>(form.code_bytes) / gpu_layout::chunk_bytes;
    return std::max(work, reading) + (0.22F * std::min(work, reading)) - (halved ? 470.0F : 0);
  }
};

/// Calls `visit(tiling)` for each way to run a product.
void each_tiling(tail_kind tail, const weight_view& weight, int tokens, int processors, int shared_limit,
                 const auto& visit) {
  // A block of a split needs a chunk in each of its slices.
  const bool can_split =
      linear_tiling({.width = 128}, tail, weight, tokens, processors, shared_limit).slices() ==
      gpu_layout::slices;
  const auto offer = [&](const tile_choice& choice) {
    const linear_tiling tiling(choice, tail, weight, tokens, processors, shared_limit);
    // Clusters of four or eight leave about a tenth of the processors out.
    const int room = processors * (choice.halved ? 2 : 1) * (choice.split >= 4 ? 10 : 11) / 11;
    if (tiling.stages >= 2 && tiling.blocks <= room) visit(tiling);
  };
  offer({.width = 128, .pairs = true});
  for (const int groups : {2, 1}) {
    offer({.width = 128, .groups = groups});
    for (const int width : {64, 32}) {
      for (int split = 1; split <= (can_split ? gpu_layout::slices : 1); split *= 2) {
        offer({.width = width, .groups = groups, .split = split});
        // Unsplit, such blocks pair up on some processors and leave others idle: 24 us for 20, in the 8B
        // shape.
        if (groups == 1 && split > 1)
          offer({.width = width, .groups = groups, .split = split, .halved = true});
      }
    }
  }
}

inline linear_tiling best_tiling(tail_kind tail, const weight_view& weight, int tokens, int processors,
                                 int shared_limit) {
  linear_tiling best({.width = 128}, tail, weight, tokens, processors, shared_limit);
  float least = std::numeric_limits<float>::max();
  each_tiling(tail, weight, tokens, processors, shared_limit, [&](const linear_tiling& tiling) {
    const float time = tiling.nanoseconds(weight, processors);
    if (time >= least) return;
    least = time;
    best = tiling;
  });
  return best;
}

}  // namespace stagecraft::cuda_kernels
