#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>

#include "stagecraft/engine/packed_batch.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/runtime.cuh"

namespace stagecraft {

/// The CUDA graphs of steps that decode, or check a few guesses. They all run in the model's one arena. Each
/// is captured when its shape has come up a few times, and the one that has lain unused longest makes room.
class step_graphs {
 public:
  static constexpr int most_graphs = 64;

  /// The driver's memory for all of them. On an H100 a launch took about half of this.
  static std::size_t most_bytes(std::size_t launches) { return most_graphs * launches * 4096; }

  /// The shape of the graph that serves a step. Above eight, sizes are padded to a multiple of eight
  /// or by at most an eighth, and contexts share a graph within a factor of four.
  static batch_shape shape_for(batch_shape shape, const batch_limits& limits, int max_context) {
    if (shape.sequences > gpu_layout::few_tokens) {
      const int step =
          std::max(8, static_cast<int>(std::bit_ceil(static_cast<unsigned>(shape.sequences))) / 16);
      shape.tokens = shape.outputs = shape.sequences =
          std::min(round_up(shape.sequences, step), limits.sequences);
    }
    std::int64_t context = gpu_layout::shortest_segment;
    while (context < shape.longest_context) context *= 4;
    shape.longest_context = static_cast<int>(std::min<std::int64_t>(context, max_context));
    return shape;
  }

  /// The graph of `enqueue` on `stream`, for the shapes of a step's parts and one of the model's slots; or
  /// null, for now.
  cudaGraphExec_t find(std::span<const batch_part> parts, int slot, cudaStream_t stream,
                       const auto& enqueue) {
    const batch_shape& shape = parts.front().shape;
    const batch_shape& last = parts.back().shape;
    entry& found = entries_[{shape.sequences, shape.tokens, shape.outputs, shape.longest_chunk,
                             shape.longest_context, shape.has_filters, shape.has_rules, shape.has_logprobs,
                             shape.late_masks + last.late_masks > 0, slot, parts.back().index, last.sequences,
                             last.tokens, last.outputs, last.longest_chunk}];
    found.last_use = ++clock_;
    // Capturing costs the host a few steps' time, which only a few sequences' launches cost anyway.
    const bool at_once =
        shape.sequences <= gpu_layout::few_tokens && shape.longest_chunk == 1 && last.longest_chunk == 1;
    if (found.graph || ++found.uses < (at_once ? 1 : 3)) return found.graph.get();
    if (count_ == most_graphs) {
      const auto age = [](const auto& known) {
        return known.second.graph ? known.second.last_use : UINT64_MAX;
      };
      entries_.erase(std::ranges::min_element(entries_, {}, age));
      --count_;
    }
    found.graph = cuda_kernels::capture(stream, enqueue);
    ++count_;
    return found.graph.get();
  }

 private:
  struct entry {
    cuda_kernels::owned_graph graph;
    std::uint64_t last_use = 0;
    int uses = 0;
  };

  std::map<std::array<int, 15>, entry> entries_;
  std::uint64_t clock_ = 0;
  int count_ = 0;
};

}  // namespace stagecraft
