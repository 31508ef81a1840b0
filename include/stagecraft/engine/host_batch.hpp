#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "stagecraft/engine/packed_batch.hpp"

namespace stagecraft {

/// A step's batch in the host's memory.
class host_batch {
 public:
  explicit host_batch(const model_info& info)
      : block_(batch_packer::most_bytes(info.limits, info.vocab_size)), sampled_(info.limits.outputs) {}

  /// Checks and packs the chunks, and enters their tokens in `history`. Valid until the next call.
  const batch_view& begin(std::span<const chunk> chunks, const model_info& info, token_id* history,
                          output_result* results, token_logprob* top) {
    const batch_shape shape = packer_.measure(chunks, info);
    packer_.pack(chunks, shape, info, block_.data(), block_.data());
    batch_ = batch_packer::view(shape, block_.data());
    batch_.history = history;
    batch_.page_tokens = info.limits.page_tokens;
    batch_.sampled = sampled_.data();
    batch_.results = results;
    batch_.top = top;
    const int* cells = batch_packer::cells(shape, block_.data());
    for (int token = 0; token < batch_.tokens; ++token) history[cells[token]] = batch_.id(token);
    return batch_;
  }

  [[nodiscard]] const batch_view& view() const { return batch_; }

 private:
  batch_packer packer_;
  std::vector<std::byte> block_;
  std::vector<token_id> sampled_;
  batch_view batch_;
};

}  // namespace stagecraft
