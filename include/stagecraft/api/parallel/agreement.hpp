#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "stagecraft/api/parallel/options.hpp"
#include "stagecraft/checkpoint/config.hpp"
#include "stagecraft/engine/load_options.hpp"
#include "stagecraft/engine/model.hpp"

/// What all ranks must have in common before a model runs.
namespace stagecraft::detail {

/// Named values, which are compared with rank 0's.
class agreement {
 public:
  template <class Value>
  agreement& add(std::string name, const Value& value) {
    terms_.emplace_back(std::move(name), fmt::format("{}", value));
    return *this;
  }

  /// All ranks call it together. It throws on each that differs.
  [[gnu::cold]] void require_of(communicator& ranks) const {
    if (ranks.rank() == 0) {
      packet_writer all;
      all.put(terms_.size());
      for (const auto& [name, value] : terms_) all.put_list(name).put_list(value);
      ranks.send(ranks.others(), topic::control, all.take());
    } else {
      compare(packet_reader(ranks.receive(0, topic::control)));
    }
    ranks.all_gather({});
  }

 private:
  using term = std::pair<std::string, std::string>;

  void compare(packet_reader from) const {
    std::vector<term> first(from.get<std::size_t>());
    for (auto& [name, value] : first) {
      name = from.get_list<std::string>();
      value = from.get_list<std::string>();
    }
    const auto [own, other] = std::ranges::mismatch(terms_, first);
    if (own == terms_.end() && other == first.end()) return;
    const auto value_in = [](const std::vector<term>& all, const std::string& name) {
      const auto found = std::ranges::find(all, name, &term::first);
      return found == all.end() ? "absent" : found->second;
    };
    const bool names_own = own != terms_.end() && value_in(first, own->first) != own->second;
    const std::string& name = names_own || other == first.end() ? own->first : other->first;
    fail("{} is {} here, but {} on rank 0", name, value_in(terms_, name), value_in(first, name));
  }

  std::vector<term> terms_;
};

[[gnu::cold]] inline agreement settings_of(const parallel_options& split, const load_options& options) {
  const auto name = [](const weight_format* format) { return format == nullptr ? "none" : format->name; };
  agreement all;
  all.add("the number of tensor ranks", split.tensor).add("the number of pipeline stages", split.pipeline);
  all.add("spread_experts", split.spread_experts).add("overlap", split.overlap);
  all.add("having a gpu_exchange", split.gpu_exchange != nullptr)
      .add("patience in ms", split.patience.count());
  all.add("max_context", options.max_context).add("cache_tokens", options.cache_tokens);
  all.add("max_sequences", options.max_sequences).add("max_batch_tokens", options.max_batch_tokens);
  all.add("eager", options.eager).add("profiling", options.ranges != nullptr);
  const char* const nvtx = std::getenv("STAGECRAFT_NVTX");
  all.add("STAGECRAFT_NVTX", nvtx != nullptr ? nvtx : "unset");
  all.add("quantize", name(options.quantize.format_for(false)));
  all.add("quantize's head", name(options.quantize.format_for(true)));
  all.add("quantize's inputs",
          options.quantize.inputs ? fmt::format("{}", *options.quantize.inputs) : "unset");
  all.add("fp8_cache", options.quantize.fp8_cache).add("the number of edits", options.edits.size());
  return all;
}

/// FNV-1a of some bytes from the middle of a tensor. Training changes them all, and a rank may not read more
/// than its share.
inline std::uint32_t sample_of(const tensor_source& source, const std::string& name,
                               const tensor_info& about) {
  std::vector<std::byte> bytes(std::min<std::uint64_t>(about.size_bytes(), 64));
  source.read(name, (about.size_bytes() - bytes.size()) / 128 * 64, bytes);
  std::uint32_t hash = 2166136261U;
  for (const std::byte next : bytes) hash = (hash ^ std::to_integer<std::uint32_t>(next)) * 16777619U;
  return hash;
}

[[gnu::cold]] inline agreement checkpoint_of(const config& file, const tensor_source& source,
                                             communicator& ranks) {
  agreement all;
  for (const std::string& key : file.keys()) all.add("the config's " + key, file.as_json(key));
  for (const std::string& name : source.names()) {
    ranks.note_progress();
    tensor_info about;
    try {
      about = source.info(name);
    } catch (const error&) {
      continue;  // It holds no numbers that a model reads, such as an old checkpoint's mask.
    }
    all.add("tensor " + name, fmt::format("{} [{}] with checksum {:08x}", name_of(about.type),
                                          fmt::join(about.shape, ", "), sample_of(source, name, about)));
  }
  return all;
}

/// Checks what loading has chosen, and gives the limits that every rank can keep.
[[gnu::cold]] inline model_info agree_on(model_info own, communicator& ranks) {
  agreement chosen;
  chosen.add("the back end", own.backend).add("the element type", name_of(own.type));
  chosen.add("the list of operations on the host", own.ops.on_host).require_of(ranks);
  int entries = own.limits.table_entries();
  for (packet& bytes : ranks.all_gather(packet_writer().put(own.limits).put(own.max_context).take())) {
    packet_reader other(std::move(bytes));
    const auto limits = other.get<batch_limits>();
    own.limits.pages = std::min(own.limits.pages, limits.pages);
    entries = std::min(entries, limits.table_entries());
    own.max_context = std::min(own.max_context, other.get<int>());
  }
  own.limits.shared_pages = entries - own.limits.pages;
  return own;
}

}  // namespace stagecraft::detail
