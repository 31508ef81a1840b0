#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "stagecraft/engine/packed_batch.hpp"

namespace stagecraft {

/// A step's batch in the host's memory, in up to `parts` parts.
class host_batch {
 public:
  host_batch(const model_info& info, int parts) : blocks_(parts), sampled_(info.limits.outputs) {
    for (std::vector<std::byte>& block : blocks_)
      block.resize(batch_packer::most_bytes(info.limits, info.vocab_size));
  }

  /// Throws if the chunks pass a limit.
  [[nodiscard]] batch_shape measure(std::span<const chunk> chunks, const model_info& info) const {
    return packer_.measure(chunks, info);
  }

  /// Packs the parts, and enters their tokens in `history`.
  void begin(std::span<const batch_part> parts, const model_info& info, token_id* history,
             output_result* results, token_logprob* top) {
    for (const batch_part& part : parts) {
      std::byte* const block = blocks_.at(part.index).data();
      packer_.pack(part, info, block, block);
      const batch_view& batch = views_.at(part.index) =
          batch_packer::view(part, block, {history, info.limits.page_tokens, sampled_.data(), results, top});
      const int* cells = batch_packer::cells(part.shape, block);
      for (int token = 0; token < batch.tokens; ++token) history[cells[token]] = batch.id(token);
    }
  }

  [[nodiscard]] const batch_view& view(int part) const { return views_.at(part); }

 private:
  batch_packer packer_;
  std::vector<std::vector<std::byte>> blocks_;
  std::vector<token_id> sampled_;
  std::array<batch_view, 2> views_;
};

}  // namespace stagecraft
