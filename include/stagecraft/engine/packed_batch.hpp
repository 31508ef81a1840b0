#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "stagecraft/core/require.hpp"
#include "stagecraft/engine/model.hpp"

namespace stagecraft {

/// Throws unless every id is in the vocabulary.
inline void require_known(std::span<const token_id> ids, const model_info& info) {
  for (const token_id id : ids) {
    require(id >= 0 && id < info.vocab_size, "token id {} is outside the model's vocabulary of {}", id,
            info.vocab_size);
  }
}

/// Checks a step's chunks and writes them as one block: its length in bytes, then the arrays of a
/// `batch_view`. Where each starts depends only on the counts of tokens, sequences and outputs, so a graph
/// captured for those counts can read any such batch.
class batch_packer {
 public:
  static std::size_t most_bytes(const batch_limits& limits) {
    return layout({limits.tokens, limits.sequences, limits.outputs}).pages + (sizeof(int) * limits.pages);
  }

  /// The arrays of a block of this shape at `block`, which may be on a device.
  static batch_view view(const batch_shape& shape, const std::byte* block) {
    const layout at(shape);
    const auto ints = [&](std::size_t offset) { return reinterpret_cast<const int*>(block + offset); };
    return {shape,
            reinterpret_cast<const output_request*>(block + at.requests),
            ints(at.ids),
            ints(at.positions),
            ints(at.sequence_of),
            ints(at.first_token),
            ints(at.first_page),
            ints(at.pages),
            ints(at.planned_lengths)};
  }

  /// `block` holds `most_bytes`.
  batch_shape pack(std::span<const chunk> chunks, const model_info& info, std::byte* block) {
    const batch_shape shape = measure(chunks, info);
    layout next(shape);
    const auto put = [&](std::size_t& offset, const auto& value) {
      std::memcpy(block + offset, &value, sizeof(value));
      offset += sizeof(value);
    };
    int token = 0;
    int page = 0;
    for (int sequence = 0; sequence < shape.sequences; ++sequence) {
      const chunk& part = chunks[sequence];
      const int size = static_cast<int>(part.ids.size());
      put(next.first_token, token);
      put(next.first_page, page);
      put(next.planned_lengths, part.planned_length);
      for (int i = 0; i < size; ++i, ++token) {
        put(next.ids, part.ids[i]);
        put(next.positions, part.start + i);
        put(next.sequence_of, sequence);
        const int output = i - (size - part.outputs);
        if (output >= 0)
          put(next.requests,
              output_request{part.sampling, token, part.targets.empty() ? no_token : part.targets[output]});
      }
      for (int i = 0; i < pages_of(part, info); ++i, ++page) put(next.pages, part.pages[i]);
    }
    put(next.first_token, token);
    std::size_t start = 0;
    put(start, static_cast<int>(next.pages));
    previous_outputs_ = shape.outputs;
    return shape;
  }

 private:
  struct layout {
    std::size_t requests = alignof(output_request);
    std::size_t ids;
    std::size_t positions;
    std::size_t sequence_of;
    std::size_t first_token;
    std::size_t first_page;
    std::size_t planned_lengths;
    std::size_t pages;

    explicit layout(const batch_shape& shape)
        : ids(requests + (sizeof(output_request) * shape.outputs)),
          positions(ids + (sizeof(int) * shape.tokens)),
          sequence_of(positions + (sizeof(int) * shape.tokens)),
          first_token(sequence_of + (sizeof(int) * shape.tokens)),
          first_page(first_token + (sizeof(int) * (shape.sequences + 1))),
          planned_lengths(first_page + (sizeof(int) * shape.sequences)),
          pages(planned_lengths + (sizeof(int) * shape.sequences)) {}
  };

  static int pages_of(const chunk& part, const model_info& info) {
    return ceil_div(part.start + static_cast<int>(part.ids.size()), info.limits.page_tokens);
  }

  void check(const chunk& part, const model_info& info) const {
    const auto size = std::ssize(part.ids);
    require(size > 0 && part.start >= 0 && part.start + size <= info.max_context,
            "step: a chunk has {} tokens from position {}; the context holds {}", size, part.start,
            info.max_context);
    require(part.outputs >= 0 && part.outputs <= size &&
                (part.targets.empty() || std::ssize(part.targets) == part.outputs),
            "step: a chunk of {} tokens has {} outputs and {} targets", size, part.outputs,
            part.targets.size());
    require(std::ssize(part.pages) >= pages_of(part, info), "step: a chunk has {} pages and needs {}",
            part.pages.size(), pages_of(part, info));
    for (const int page : part.pages.first(pages_of(part, info))) {
      require(page >= 0 && page < info.limits.pages, "step: page {} is outside the cache of {}", page,
              info.limits.pages);
    }
    for (const token_id& id : part.ids) {
      if (id >= 0 || sampled_at(id) >= previous_outputs_) require_known({&id, 1}, info);
    }
    require_known(part.targets, info);
    check_sampling(part.sampling);
  }

  [[nodiscard]] batch_shape measure(std::span<const chunk> chunks, const model_info& info) const {
    const batch_limits& limits = info.limits;
    require(!chunks.empty() && std::ssize(chunks) <= limits.sequences, "step: {} sequences; it takes 1 to {}",
            chunks.size(), limits.sequences);
    batch_shape shape{.sequences = static_cast<int>(chunks.size())};
    int pages = 0;
    for (const chunk& part : chunks) {
      check(part, info);
      const int size = static_cast<int>(part.ids.size());
      shape.tokens += size;
      shape.outputs += part.outputs;
      pages += pages_of(part, info);
      require(shape.tokens <= limits.tokens && shape.outputs <= limits.outputs && pages <= limits.pages,
              "step: at least {} tokens, {} outputs and {} pages; the limits are {}, {} and {}", shape.tokens,
              shape.outputs, pages, limits.tokens, limits.outputs, limits.pages);
      shape.longest_chunk = std::max(shape.longest_chunk, size);
      shape.longest_context = std::max(shape.longest_context, part.start + size);
      shape.has_targets = shape.has_targets || !part.targets.empty();
      shape.has_filters = shape.has_filters || (part.outputs > 0 && part.sampling.has_filters());
    }
    return shape;
  }

  int previous_outputs_ = 0;
};

}  // namespace stagecraft
