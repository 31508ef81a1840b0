#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/core/require.hpp"
#include "stagecraft/engine/model.hpp"

namespace stagecraft {

/// The longest list of biases that an output can have.
inline constexpr int most_biases = 2048;

/// Throws unless every id is in the vocabulary.
inline void require_known(std::span<const token_id> ids, const model_info& info,
                          std::string_view what = "token id") {
  for (const token_id id : ids)
    require(id >= 0 && id < info.vocab_size, "{} {} is outside the model's vocabulary of {}", what, id,
            info.vocab_size);
}

inline void require_page(int page, const model_info& info) {
  require(page >= 0 && page < info.limits.pages, "step: page {} is outside the cache of {}", page,
          info.limits.pages);
}

inline void require_outputs(int first, int count, const batch_shape& shape) {
  require(first >= 0 && count >= 0 && count <= shape.outputs - first,
          "logits: asked for {} outputs from {}; the step has {}", count, first, shape.outputs);
}

inline void require_masks(std::size_t count, const batch_shape& shape) {
  require(count > 0 && std::cmp_equal(count, shape.late_masks), "draw: {} masks; the step waits for {}",
          count, shape.late_masks);
}

inline std::size_t cached_tokens(std::span<const chunk> chunks) {
  std::size_t total = 0;
  for (const chunk& part : chunks) total += part.start + part.ids.size();
  return total;
}

/// The chunks that run together: a step, or one of the halves that overlap.
struct batch_part {
  std::span<const chunk> chunks;
  batch_shape shape;
  int index = 0;  ///< Of its arena and its block.
  int first_output = 0;
  std::size_t cached_tokens = 0;  ///< For a profile of a whole step.
};

/// What the parts of a step share, as `batch_view` describes it.
struct step_memory {
  const token_id* history;
  int page_tokens;
  token_id* sampled;
  output_result* results;
  token_logprob* top;
};

/// For `model::trace`: a chunk as pieces of up to `most` tokens, all of which are outputs.
inline std::vector<chunk> traced_pieces(const chunk& whole, int most) {
  std::vector<chunk> pieces;
  for (int first = 0; first < std::ssize(whole.ids); first += most) {
    const int rows = std::min(most, static_cast<int>(whole.ids.size()) - first);
    pieces.push_back({.ids = whole.ids.subspan(first, rows),
                      .start = whole.start + first,
                      .pages = whole.pages,
                      .outputs = rows,
                      .planned_length = whole.planned_length});
  }
  return pieces;
}

/// Checks a step's chunks and writes them as one block: its length in bytes, then the arrays of a
/// `batch_view`, then the lists of its rules. Where each array starts depends only on the batch's shape, so a
/// graph captured for that shape can read any such batch. Late masks lie apart, at the end of `most_bytes`.
class batch_packer {
 public:
  static std::size_t most_bytes(const batch_limits& limits, int vocabulary) {
    const batch_shape largest{
        .tokens = limits.tokens, .sequences = limits.sequences, .outputs = limits.outputs, .has_rules = true};
    const std::size_t lists = (sizeof(logit_bias) * most_biases) + mask_bytes(vocabulary);
    return fixed_bytes(largest) + (sizeof(int) * limits.table_entries()) +
           ((sizeof(int) + lists) * limits.sequences);
  }

  /// The bytes before the page tables.
  static std::size_t fixed_bytes(const batch_shape& shape) { return layout(shape).pages; }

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
            ints(at.planned_lengths),
            reinterpret_cast<const logit_rules*>(block + at.rules)};
  }

  /// The whole view of a part.
  static batch_view view(const batch_part& part, const std::byte* block, const step_memory& shared) {
    batch_view batch = view(part.shape, block);
    batch.history = shared.history;
    batch.page_tokens = shared.page_tokens;
    batch.first_output = part.first_output;
    batch.sampled = shared.sampled + part.first_output;
    batch.results = shared.results + part.first_output;
    batch.top = shared.top + (std::ptrdiff_t{part.first_output} * most_top_logprobs);
    return batch;
  }

  /// [tokens]: where each belongs in `batch_view::history`.
  static const int* cells(const batch_shape& shape, const std::byte* block) {
    return reinterpret_cast<const int*>(block + layout(shape).cells);
  }

  /// Throws if the chunks pass a limit.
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
      require(
          shape.tokens <= limits.tokens && shape.outputs <= limits.outputs && pages <= limits.table_entries(),
          "step: at least {} tokens, {} outputs and {} pages; the limits are {}, {} and {}", shape.tokens,
          shape.outputs, pages, limits.tokens, limits.outputs, limits.table_entries());
      shape.longest_chunk = std::max(shape.longest_chunk, size);
      shape.longest_context = std::max(shape.longest_context, part.start + size);
      const bool draws = part.outputs > std::ssize(part.targets);
      shape.has_logprobs = shape.has_logprobs || !part.targets.empty() || (draws && part.logprobs >= 0);
      shape.has_filters = shape.has_filters || (draws && part.sampling.has_filters());
      shape.has_rules = shape.has_rules || (draws && (part.late_mask || !part.rules.is_neutral()));
      shape.late_masks += part.late_mask ? 1 : 0;
    }
    return shape;
  }

  /// Writes chunks of the measured `shape` to `block`, which holds `most_bytes` and will be read at
  /// `address`. Sequences that the shape has beyond the chunks get one token each, in the cache's spare page.
  void pack(std::span<const chunk> chunks, const batch_shape& shape, const model_info& info, std::byte* block,
            const std::byte* address) {
    writer out{info, block, address, layout(shape), shape.has_rules, late_masks_start(shape, info)};
    out.lists = out.next.pages + (sizeof(int) * (shape.sequences - chunks.size()));
    for (const chunk& part : chunks) out.lists += sizeof(int) * pages_of(part, info);
    previous_outputs_ = 0;
    for (const chunk& part : chunks) {
      out.add(part);
      previous_outputs_ += part.outputs;
    }
    constexpr token_id any = 0;
    while (out.sequence < shape.sequences) out.add({{&any, 1}, 0, {&info.limits.pages, 1}});
    out.put(out.next.first_token, out.token);
    std::size_t start = 0;
    out.put(start, static_cast<int>(out.lists));
  }

  /// The same for each part of a step, in order.
  void pack(const batch_part& part, const model_info& info, std::byte* block, const std::byte* address) {
    pack(part.chunks, part.shape, info, block, address);
    previous_outputs_ += part.first_output;
  }

  /// For one that only measures: how many outputs the next step's ids may stand for.
  void follow(int outputs) { previous_outputs_ = outputs; }

  /// Writes what `model::draw` is given to the block, and returns the part that changed.
  static std::span<const std::byte> pack_masks(std::span<const std::uint32_t* const> masks,
                                               const batch_shape& shape, const model_info& info,
                                               std::byte* block) {
    require_masks(masks.size(), shape);
    const std::size_t bytes = mask_bytes(info.vocab_size);
    std::byte* const first = block + late_masks_start(shape, info);
    for (std::size_t i = 0; i < masks.size(); ++i) {
      std::byte* const target = first + (i * bytes);
      masks[i] != nullptr ? std::memcpy(target, masks[i], bytes) : std::memset(target, 0xff, bytes);
    }
    return {first, masks.size() * bytes};
  }

 private:
  struct layout {
    std::size_t requests = alignof(output_request);
    std::size_t rules;
    std::size_t ids;
    std::size_t cells;
    std::size_t positions;
    std::size_t sequence_of;
    std::size_t first_token;
    std::size_t first_page;
    std::size_t planned_lengths;
    std::size_t pages;

    explicit layout(const batch_shape& shape)
        : rules(requests + (sizeof(output_request) * shape.outputs)),
          ids(rules + (shape.has_rules ? sizeof(logit_rules) * shape.outputs : 0)),
          cells(ids + (sizeof(int) * shape.tokens)),
          positions(cells + (sizeof(int) * shape.tokens)),
          sequence_of(positions + (sizeof(int) * shape.tokens)),
          first_token(sequence_of + (sizeof(int) * shape.tokens)),
          first_page(first_token + (sizeof(int) * (shape.sequences + 1))),
          planned_lengths(first_page + (sizeof(int) * shape.sequences)),
          pages(planned_lengths + (sizeof(int) * shape.sequences)) {}
  };

  struct writer {
    const model_info& info;
    std::byte* block;
    const std::byte* address;
    layout next;
    bool has_rules;
    std::size_t late_mask;
    std::size_t lists = 0;
    int sequence = 0;
    int token = 0;
    int page = 0;
    logit_rules chunk_rules = {};  ///< With their lists in the block.

    void put(std::size_t& offset, const auto& value) const {
      std::memcpy(block + offset, &value, sizeof(value));
      offset += sizeof(value);
    }

    template <class T>
    const T* put_list(const T* data, std::size_t bytes) {
      if (data == nullptr) return nullptr;
      std::memcpy(block + lists, data, bytes);
      lists += bytes;
      return reinterpret_cast<const T*>(address + lists - bytes);
    }

    void add(const chunk& part) {
      const int size = static_cast<int>(part.ids.size());
      const int page_tokens = info.limits.page_tokens;
      put(next.first_token, token);
      put(next.first_page, page);
      put(next.planned_lengths, part.planned_length);
      for (int i = 0; i < size; ++i, ++token) {
        const int position = part.start + i;
        put(next.ids, part.ids[i]);
        put(next.cells, (part.pages[position / page_tokens] * page_tokens) + (position % page_tokens));
        put(next.positions, position);
        put(next.sequence_of, sequence);
        if (i >= size - part.outputs) add_output(part, i - (size - part.outputs));
      }
      for (int i = 0; i < pages_of(part, info); ++i, ++page) put(next.pages, part.pages[i]);
      ++sequence;
    }

    void add_output(const chunk& part, int output) {
      const bool draws = output >= std::ssize(part.targets);
      put(next.requests, draws ? output_request{part.sampling, token, no_token, part.logprobs}
                               : output_request{{}, token, part.targets[output], part.target_logprobs});
      if (!has_rules) return;
      const int later = part.outputs - 1 - output;
      if (!draws || later > part.guesses) return put(next.rules, logit_rules{});
      if (later == part.guesses) chunk_rules = put_lists(part);
      logit_rules rules = chunk_rules;
      const int length = rules.penalizes() ? part.start + static_cast<int>(part.ids.size()) - later : 0;
      rules.prompt = {nullptr, std::clamp(rules.prompt.size, 0, length)};
      rules.output = {nullptr, length - rules.prompt.size};
      put(next.rules, rules);
    }

    logit_rules put_lists(const chunk& part) {
      logit_rules rules = part.rules;
      rules.biases.data = put_list(rules.biases.data, sizeof(logit_bias) * rules.biases.size);
      const std::size_t bytes = mask_bytes(info.vocab_size);
      rules.allowed =
          part.late_mask
              ? reinterpret_cast<const std::uint32_t*>(address + std::exchange(late_mask, late_mask + bytes))
              : put_list(rules.allowed, bytes);
      return rules;
    }
  };

  static std::size_t mask_bytes(int vocabulary) { return sizeof(std::uint32_t) * ceil_div(vocabulary, 32); }

  static std::size_t late_masks_start(const batch_shape& shape, const model_info& info) {
    return most_bytes(info.limits, info.vocab_size) - (shape.late_masks * mask_bytes(info.vocab_size));
  }

  static int pages_of(const chunk& part, const model_info& info) {
    return ceil_div(part.start + static_cast<int>(part.ids.size()), info.limits.page_tokens);
  }

  void check(const chunk& part, const model_info& info) const {
    const auto size = std::ssize(part.ids);
    require(size > 0 && part.start >= 0 && part.start + size <= info.max_context,
            "step: a chunk has {} tokens from position {}; the context holds {}", size, part.start,
            info.max_context);
    require(part.outputs >= 0 && part.outputs <= size && std::ssize(part.targets) <= part.outputs,
            "step: a chunk of {} tokens has {} outputs and {} targets", size, part.outputs,
            part.targets.size());
    require(std::ssize(part.pages) >= pages_of(part, info), "step: a chunk has {} pages and needs {}",
            part.pages.size(), pages_of(part, info));
    for (const int page : part.pages.first(pages_of(part, info))) require_page(page, info);
    for (const token_id& id : part.ids) {
      if (id >= 0 || sampled_at(id) >= previous_outputs_) require_known({&id, 1}, info);
    }
    require(std::max(part.logprobs, part.target_logprobs) <= most_top_logprobs && part.target_logprobs >= 0,
            "step: a chunk lists {} and {} log-probabilities; the most is {}", part.logprobs,
            part.target_logprobs, most_top_logprobs);
    require(part.rules.biases.size >= 0 && part.rules.biases.size <= most_biases,
            "step: a chunk has {} biases; the most is {}", part.rules.biases.size, most_biases);
    require(!part.late_mask || (info.feeds_back() && part.outputs > std::ssize(part.targets)),
            "step: a late mask needs a chunk that draws, and a model that queues steps");
    require(part.guesses == 0 || (part.guesses > 0 && part.guesses < part.outputs - std::ssize(part.targets)),
            "step: a chunk has {} guesses, and needs a draw before each and after the last", part.guesses);
    require_known(part.targets, info);
    check_sampling(part.sampling);
    check_sampling(part.rules);
  }

  int previous_outputs_ = 0;
};

}  // namespace stagecraft
