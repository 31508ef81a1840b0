#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/core/weight.hpp"
#include "stagecraft/dispatch/target.hpp"

namespace stagecraft {

inline constexpr std::size_t buffer_alignment = 256;

struct memory_need {
  std::size_t weight_bytes = 0;  ///< With constant tables and counters.
  std::size_t arena_bytes = 0;
  std::size_t cache_bytes = 0;
  std::size_t other_bytes = 0;  ///< What lies outside the model's block: batches, graphs and loading buffers.

  [[nodiscard]] std::size_t block_bytes() const { return weight_bytes + arena_bytes + cache_bytes; }
  [[nodiscard]] std::size_t total() const { return block_bytes() + other_bytes; }

  friend bool operator==(const memory_need&, const memory_need&) = default;
};

/// A tensor of the checkpoint that every back end keeps in fp32, in its stored order.
struct table_request {
  std::string name;
  std::vector<std::int64_t> shape;

  [[nodiscard]] std::size_t size() const {
    std::size_t count = 1;
    for (const std::int64_t extent : shape) count *= extent;
    return count;
  }

  friend auto operator<=>(const table_request&, const table_request&) = default;
};

/// The matrices that are not plain values, by their tensors.
using weight_codings = std::map<std::vector<weight_part>, matrix_coding>;

/// A model's one block of memory: weights, then the arena, then the KV cache. Every plan is made twice. The
/// first time, what it asks for is counted and every address is null; the second follows `place`.
class resources {
 public:
  resources(target device, batch_limits limits, weight_codings codings = {}, int arenas = 1)
      : target_(device),
        limits_(limits),
        arenas_(arenas),
        codings_(std::make_shared<weight_codings>(std::move(codings))) {}

  /// Empty, with the same device and codings.
  [[nodiscard]] resources with(batch_limits limits) const { return {target_, limits, *codings_, arenas_}; }

  [[nodiscard]] const target& device() const { return target_; }
  [[nodiscard]] const batch_limits& limits() const { return limits_; }
  [[nodiscard]] const memory_need& need() const { return need_; }
  [[nodiscard]] bool placed() const { return base_ != nullptr; }

  /// Takes a block of `need().block_bytes()` bytes, whose weight part the back end must zero before it loads.
  void place(void* block) { base_ = static_cast<std::byte*>(block); }

  /// Equal requests share one copy.
  weight_view weight(const weight_request& request, weight_use use = weight_use::other) {
    weight_view view{nullptr, request.rows(), request.columns, request.layout};
    const auto coded = use == weight_use::other ? codings_->end() : codings_->find(request.parts);
    // A lookup cannot follow an order, so it gets a copy of its own.
    if (coded != codings_->end() && (use != weight_use::lookup || coded->second.order.empty())) {
      const auto& [coding, order] = coded->second;
      view.coding = coding;
      if (!order.empty()) view.order = constant({order.begin(), order.end()});
    }
    const auto [entry, is_new] = weights_.try_emplace({request, view.coding.format != nullptr},
                                                      stored_weight{view, need_.weight_bytes, use});
    if (is_new) need_.weight_bytes += round_up(bytes_of(view), buffer_alignment);
    entry->second.use = std::max(entry->second.use, use);
    if (use == weight_use::other) read_plain_.insert(request.parts);
    view.data = at(entry->second.offset);
    return view;
  }

  /// Whether something reads it that cannot read codes. Coded, it would be held twice.
  [[nodiscard]] bool is_read_plain(const weight_request& request) const {
    return read_plain_.contains(request.parts);
  }

  /// Whether a product with the weight must first reorder or round its input.
  [[nodiscard]] bool copies_input(const weight_request& request) const {
    const auto coded = codings_->find(request.parts);
    return coded != codings_->end() &&
           (!coded->second.order.empty() || (target_.on_gpu && coded->second.coding.coarse_inputs));
  }

  const float* constant(const std::vector<float>& table) {
    return static_cast<const float*>(at(reserve(constants_, table, table.size() * sizeof(float))));
  }

  const float* table(const table_request& request) {
    return static_cast<const float*>(at(reserve(tables_, request, sizeof(float) * request.size())));
  }

  /// Memory that starts as zeros, and that every kernel using it leaves so.
  void* zeros(std::size_t bytes) { return at(reserve(zeros_, bytes, bytes)); }

  /// Plans that run at the same time each have an arena.
  void* arena(std::size_t offset, int index = 0) {
    return at(need_.weight_bytes + (need_.arena_bytes / arenas_ * index) + offset);
  }
  void* cache(std::size_t offset) { return at(need_.weight_bytes + need_.arena_bytes + offset); }

  void grow(std::size_t arena_bytes, std::size_t cache_bytes) {
    need_.arena_bytes = std::max(need_.arena_bytes, arena_bytes * arenas_);
    need_.cache_bytes = std::max(need_.cache_bytes, cache_bytes);
  }

  [[nodiscard]] std::vector<std::pair<weight_request, weight_view>> weights_to_load() const {
    std::vector<std::pair<weight_request, weight_view>> all;
    all.reserve(weights_.size());
    for (const auto& [key, stored] : weights_)
      all.emplace_back(key.first, stored.view).second.data = at(stored.offset);
    return all;
  }

  /// For each weight, the last of its uses in the order of their enum.
  [[nodiscard]] std::vector<std::pair<weight_request, weight_use>> uses() const {
    std::vector<std::pair<weight_request, weight_use>> all;
    all.reserve(weights_.size());
    for (const auto& [key, stored] : weights_) all.emplace_back(key.first, stored.use);
    return all;
  }

  [[nodiscard]] const std::map<table_request, std::size_t>& tables() const { return tables_; }

  /// Calls `store(address, values)` for each constant, and for each table, whose values `read` gives.
  void store_floats(auto read, auto store) const {
    for (const auto& [values, offset] : constants_) store(at(offset), values);
    for (const auto& [request, offset] : tables_) store(at(offset), read(request));
  }

 private:
  struct stored_weight {
    weight_view view;  ///< Without its addresses.
    std::size_t offset;
    weight_use use;
  };

  template <class Key>
  std::size_t reserve(std::map<Key, std::size_t>& known, const Key& key, std::size_t bytes) {
    const auto [entry, is_new] = known.try_emplace(key, need_.weight_bytes);
    if (is_new) need_.weight_bytes += round_up(bytes, buffer_alignment);
    return entry->second;
  }

  [[nodiscard]] void* at(std::size_t offset) const { return placed() ? base_ + offset : nullptr; }

  [[nodiscard]] std::size_t bytes_of(const weight_view& weight) const {
    if (weight.coding.format != nullptr && target_.coded_bytes != nullptr) return target_.coded_bytes(weight);
    const bool tiled = weight.layout != weight_layout::vector;
    return size_of(target_.type) * round_up(weight.rows, tiled ? target_.tile_rows : 1) *
           round_up(weight.columns, tiled ? target_.tile_columns : 1);
  }

  target target_;
  batch_limits limits_;
  int arenas_;
  memory_need need_;
  std::shared_ptr<const weight_codings> codings_;
  std::map<std::pair<weight_request, bool>, stored_weight> weights_;  ///< By whether it is coded, too.
  std::set<std::vector<weight_part>> read_plain_;
  std::map<std::vector<float>, std::size_t> constants_;
  std::map<table_request, std::size_t> tables_;
  std::map<std::size_t, std::size_t> zeros_;
  std::byte* base_ = nullptr;
};

}  // namespace stagecraft
