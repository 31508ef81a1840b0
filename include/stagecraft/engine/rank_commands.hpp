#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "stagecraft/engine/model.hpp"
#include "stagecraft/parallel/packet_fields.hpp"

/// How the calls of a `model` travel from rank 0 to the others.
namespace stagecraft::detail {

enum class rank_command : std::uint8_t { submit, draw, wait, logits, copy_page, stop };

inline void put_mask(packet_writer& out, const std::uint32_t* mask, int vocabulary) {
  out.put_list(std::span(mask, mask == nullptr ? 0 : ceil_div(vocabulary, 32)));
}

/// A chunk goes as it is, and then what it points to.
inline void put_chunks(packet_writer& out, std::span<const chunk> chunks, const model_info& info) {
  out.put_list(chunks);
  for (const chunk& part : chunks) {
    const int pages = ceil_div(part.start + static_cast<int>(part.ids.size()), info.limits.page_tokens);
    out.put_list(part.ids).put_list(part.pages.first(pages)).put_list(part.targets);
    out.put_list(std::span(part.rules.biases.data, part.rules.biases.size));
    put_mask(out, part.rules.allowed, info.vocab_size);
  }
}

/// Reads what the two functions above wrote, and owns the lists that the results point to.
class received_lists {
 public:
  explicit received_lists(packet_reader& from) : from_(from) {}

  const std::uint32_t* mask() {
    const std::span<const std::uint32_t> words = next(masks_);
    return words.empty() ? nullptr : words.data();
  }

  std::vector<chunk> chunks() {
    auto all = from_.get_list<std::vector<chunk>>();
    for (chunk& part : all) {
      part.ids = next(numbers_);
      part.pages = next(numbers_);
      part.targets = next(numbers_);
      part.rules.biases.data = next(biases_).data();
      part.rules.allowed = mask();
      part.rules.prompt.data = part.rules.output.data = nullptr;
    }
    return all;
  }

 private:
  template <class T>
  std::span<const T> next(std::vector<std::vector<T>>& kept) {
    return kept.emplace_back(from_.get_list<std::vector<T>>());
  }

  packet_reader& from_;
  std::vector<std::vector<int>> numbers_;
  std::vector<std::vector<logit_bias>> biases_;
  std::vector<std::vector<std::uint32_t>> masks_;
};

}  // namespace stagecraft::detail
