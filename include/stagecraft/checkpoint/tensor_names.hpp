#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"

namespace stagecraft {

/// Finds a family's tensors under the names that a checkpoint may give them.
struct tensor_names {
  static constexpr std::string_view head = "lm_head.weight";

  std::string_view base_prefix;  ///< A checkpoint saved without its head leaves this off.
  std::string_view
      tied_to_head;  ///< The embeddings, if the head is tied to them; either may be the one stored.

  /// The name as given, if the checkpoint has no such tensor.
  [[nodiscard]] std::string find(const tensor_source& source, const std::string& name) const {
    std::string found = spelling(source, name);
    if (found.empty() && name == tied_to_head) found = spelling(source, std::string(head));
    return found.empty() ? name : found;
  }

  /// Whether the checkpoint has a head that differs from the embeddings. transformers then uses it, whatever
  /// the config says of tying.
  [[nodiscard]] bool has_own_head(const tensor_source& source) const {
    const std::string names[] = {find(source, std::string(head)), find(source, std::string(tied_to_head))};
    if (!source.contains(names[0]) || names[0] == names[1]) return false;
    const tensor_info first = source.info(names[0]);
    const tensor_info second = source.info(names[1]);
    if (first.type != second.type || first.shape != second.shape) return true;
    const std::uint64_t bytes = first.size_bytes();
    std::vector<char> pieces[2];
    for (std::uint64_t offset = 0; offset < bytes && pieces[0] == pieces[1]; offset += pieces[0].size()) {
      for (int i = 0; i < 2; ++i) {
        pieces[i].resize(std::min<std::uint64_t>(bytes - offset, 1U << 18U));
        source.read(names[i], offset, std::as_writable_bytes(std::span(pieces[i])));
      }
    }
    return pieces[0] != pieces[1];
  }

 private:
  /// Empty if there is none. A model that also sees images nests its text part; GPT-NeoX has its own name for
  /// the head.
  [[gnu::cold]] [[nodiscard]] std::string spelling(const tensor_source& source,
                                                   const std::string& name) const {
    if (source.contains(name)) return name;
    const std::string bare = name.substr(name.starts_with(base_prefix) ? base_prefix.size() : 0);
    const std::string others[] = {bare, "language_model." + name, "model.language_model." + bare,
                                  name == head ? "embed_out.weight" : name};
    for (const std::string& other : others) {
      if (source.contains(other)) return other;
    }
    return {};
  }
};

}  // namespace stagecraft
