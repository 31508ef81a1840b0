#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "stagecraft/engine/lowered_model.hpp"
#include "stagecraft/engine/model_weights.hpp"
#include "stagecraft/kernels/native/place_piece.hpp"

/// A model's block of memory on the host: that of `cpu` or `native`, or that of the twins inside any back
/// end.
namespace stagecraft::detail {

using piece_store = std::function<void(const weight_piece&, const std::byte*)>;
using band_store = std::function<void(const weight_band&, const coded_rows&)>;

/// One loading thread's way into a block. Without a `band_store`, it stores the values that codes stand for.
class host_sink {
 public:
  host_sink(const piece_store& pieces, const band_store& bands) : pieces_(pieces), bands_(bands) {}

  [[nodiscard]] std::byte* buffer() const { return bytes_.get(); }
  void store(const weight_piece& piece) const { pieces_(piece, buffer()); }

  void store(const weight_band& band) const {
    const weight_format& format = *band.target.coding.format;
    const coded_rows codes = band.codes().placed_at(buffer() + band.value_bytes());
    std::vector<float> values(codes.columns);
    for (int row = 0; row < codes.rows && !band.target.coding.stored; ++row) {
      convert(buffer() + (size_of(band.type) * row * codes.columns), band.type, values.data(),
              element_type::f32, values.size());
      format.quantize(values.data(), codes.part(row, 1));
    }
    if (bands_) return bands_(band, codes);
    for (int row = 0; row < codes.rows; ++row) {
      decode_row(format, codes, row, values.data());
      pieces_({band.target, band.row_of(row), 0, 1, codes.columns},
              reinterpret_cast<const std::byte*>(values.data()));
    }
  }

 private:
  const piece_store& pieces_;
  const band_store& bands_;
  std::unique_ptr<std::byte[]> bytes_ =
      std::make_unique_for_overwrite<std::byte[]>(weight_loader::piece_bytes);
};

/// With zeros where the weights will be.
inline buffer allocate_host_block(const memory_need& need, const allocator& callers) {
  if (!callers.allocate) return map_zeros(need.block_bytes(), need.weight_bytes + need.arena_bytes);
  buffer block = allocate(callers, need.block_bytes());
  std::memset(block.get(), 0, need.weight_bytes);
  return block;
}

[[gnu::cold]] inline void load_host_block(const resources& memory, const model_weights& source,
                                          const load_options& options, const piece_store& pieces,
                                          const band_store& bands = {}) {
  // Small enough to be packed from the cache that it was read into.
  constexpr std::size_t cached_piece_bytes = std::size_t{512} << 10U;
  source.load_floats(memory, [](void* address, const std::vector<float>& values) {
    std::ranges::copy(values, static_cast<float*>(address));
  });
  source.load(
      memory.weights_to_load(), thread_count(options), options.events,
      [&] { return host_sink(pieces, bands); }, cached_piece_bytes);
}

inline void copy_host_page(void* cache, std::span<const page_run> pools, int from, int to) {
  auto* const bytes = static_cast<std::byte*>(cache);
  for (const page_run& pool : pools)
    std::memmove(bytes + pool.start_of(to), bytes + pool.start_of(from), pool.page_bytes);
}

/// The memory of the operations that run as their twins. Empty if there are none.
class twin_block {
 public:
  twin_block() = default;
  twin_block(const lowered_model& lowered, const allocator& callers) {
    if (!lowered.has_twins()) return;
    const memory_need& need = lowered.twin_memory().need();
    require(callers.allocate || need.block_bytes() <= available_host_bytes(),
            "not enough memory: {} on the host need {} MiB; a smaller cache_tokens needs less",
            fmt::join(lowered.info().ops.on_host, ", "), need.block_bytes() >> 20U);
    block_ = allocate_host_block(need, callers);
    cache_ = static_cast<std::byte*>(block_.get()) + need.weight_bytes + need.arena_bytes;
  }

  [[nodiscard]] void* get() const { return block_.get(); }
  [[nodiscard]] token_id* history() const { return static_cast<token_id*>(cache_); }

  void load(const lowered_model& lowered, const model_weights& source, const load_options& options) const {
    if (block_) load_host_block(lowered.twin_memory(), source, options, store_widened);
  }

  void copy_page(const lowered_model& lowered, int from, int to) const {
    if (block_) copy_host_page(cache_, lowered.plan_of({}).twin.pools, from, to);
  }

 private:
  static void store_widened(const weight_piece& piece, const std::byte* bytes) {
    std::vector<float> values(static_cast<std::size_t>(piece.lines) * piece.line_length);
    convert(bytes, piece.type, values.data(), element_type::f32, values.size());
    native_kernels::place_piece(piece, values.data());
  }

  buffer block_;
  void* cache_ = nullptr;
};

}  // namespace stagecraft::detail
