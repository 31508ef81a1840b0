#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/wrapping_source.hpp"
#include "stagecraft/core/observer.hpp"
#include "stagecraft/core/require.hpp"

namespace stagecraft::detail {

/// One warning for all of `names`, if there are any. `owner` is "the checkpoint" or the like.
[[gnu::cold]] inline void warn_of_unused(const std::vector<std::string>& names, std::string_view owner,
                                         const observer& events) {
  constexpr std::size_t most_listed = 32;
  std::string list;
  for (std::size_t i = 0; i < names.size() && i < most_listed; ++i)
    list.append(i == 0 ? "" : ", ").append(names[i]);
  if (names.size() > most_listed) list += fmt::format(" and {} more", names.size() - most_listed);
  if (!names.empty()) events.warn(fmt::format("{} has tensors that the model does not use: {}", owner, list));
}

/// Passes another source on, and notes which of its tensors are read.
class watched_source final : public wrapping_source {
 public:
  explicit watched_source(const tensor_source& source) : wrapping_source(source) {}

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    base_.read(name, offset_bytes, bytes);
    note(name);
  }

  void read_codes(const std::string& name, int first_row, int first_column,
                  const coded_rows& to) const override {
    base_.read_codes(name, first_row, first_column, to);
    note(name);
  }

  /// The tensors not read so far, apart from the frequencies and masks that older checkpoints store.
  [[gnu::cold]] [[nodiscard]] std::vector<std::string> unused() const {
    const std::scoped_lock lock(mutex_);
    std::vector<std::string> names;
    for (const std::string& name : base_.names()) {
      bool is_used = read_.contains(name);
      for (const char* buffer : {".inv_freq", ".masked_bias", ".attn.bias", ".attention.bias"})
        is_used = is_used || name.ends_with(buffer);
      if (!is_used && !is_spare_bias(name)) names.push_back(name);
    }
    return names;
  }

 private:
  void note(const std::string& name) const {
    const std::scoped_lock lock(mutex_);
    read_.insert(name);
  }

  /// GPTQ gives a bias of zeros to a linear that had none.
  [[gnu::cold]] [[nodiscard]] bool is_spare_bias(const std::string& name) const {
    if (!name.ends_with(".bias") || !base_.is_quantized(name.substr(0, name.rfind('.')) + ".weight"))
      return false;
    std::vector<std::byte> bytes(base_.info(name).size_bytes());
    base_.read(name, 0, bytes);
    return std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes);
  }

  mutable std::mutex mutex_;
  mutable std::set<std::string> read_;
};

}  // namespace stagecraft::detail
