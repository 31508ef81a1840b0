#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"

namespace stagecraft::detail {

/// A tensor that holds a quantised matrix's codes, scales or zeros, as lines of items.
struct stored_grid {
  std::string name;         ///< Empty if there is none.
  bool transposed = false;  ///< Its lines run down the matrix's rows.
  int rows_per_item = 1;
  std::size_t item_bytes = 0;
  std::size_t lines = 0;
  std::size_t line_bytes = 0;
};

/// Reads rectangles of grids. A few rows of a transposed one are a few bytes of every line, so those come
/// from tiles that are read whole, shared between threads, and dropped once all their bytes were taken.
class grid_reader {
 public:
  static constexpr std::size_t most_held_bytes = std::size_t{160} << 20U;

  /// Lines, and bytes within each.
  struct rectangle {
    std::size_t top, bottom, left, right;

    [[nodiscard]] std::size_t width() const { return right - left; }
    [[nodiscard]] std::size_t bytes() const { return (bottom - top) * width(); }
  };

  explicit grid_reader(const tensor_source& source) : source_(source) {}

  /// Fills `to` without gaps.
  void read(const stored_grid& grid, const rectangle& wanted, std::byte* to) const {
    const std::size_t worth_a_call = grid.transposed ? 4096 : 256;
    if (wanted.width() >= std::min(grid.line_bytes, worth_a_call) || wanted.bottom - wanted.top == 1)
      return read_directly(grid, wanted, to);
    const std::size_t width = std::min(grid.line_bytes, std::max<std::size_t>(column_bytes / grid.lines, 64));
    const std::size_t height = std::max<std::size_t>(tile_bytes / width, 1);
    std::vector<std::shared_ptr<tile>> busy;
    for (std::size_t left = wanted.left / width * width; left < wanted.right; left += width) {
      for (std::size_t top = wanted.top / height * height; top < wanted.bottom; top += height) {
        const rectangle place{top, std::min(top + height, grid.lines), left,
                              std::min(left + width, grid.line_bytes)};
        const std::shared_ptr<tile> next = claim(grid, place, overlap(place, wanted).bytes());
        if (!take(*next, wanted, to, false)) busy.push_back(next);
      }
    }
    for (const std::shared_ptr<tile>& next : busy) take(*next, wanted, to, true);
  }

 private:
  static constexpr std::size_t tile_bytes = std::size_t{1} << 20U;
  /// Of the tiles above one another, all of which one row needs. Four such columns can be in use at once.
  static constexpr std::size_t column_bytes = most_held_bytes / 5;

  struct tile {
    const stored_grid* grid = nullptr;
    rectangle place = {};
    std::size_t claimed_bytes = 0;
    std::mutex filling;
    std::unique_ptr<std::byte[]> bytes;
  };

  static rectangle overlap(const rectangle& a, const rectangle& b) {
    return {std::max(a.top, b.top), std::min(a.bottom, b.bottom), std::max(a.left, b.left),
            std::min(a.right, b.right)};
  }

  void read_directly(const stored_grid& grid, const rectangle& wanted, std::byte* to) const {
    const std::size_t step = wanted.width() == grid.line_bytes ? wanted.bottom - wanted.top : 1;
    for (std::size_t line = wanted.top; line < wanted.bottom; line += step, to += step * wanted.width())
      source_.read(grid.name, (line * grid.line_bytes) + wanted.left, {to, step * wanted.width()});
  }

  std::shared_ptr<tile> claim(const stored_grid& grid, const rectangle& place, std::size_t bytes) const {
    const std::scoped_lock lock(mutex_);
    auto found = std::ranges::find_if(tiles_, [&](const std::shared_ptr<tile>& held) {
      return held->grid == &grid && held->place.top == place.top && held->place.left == place.left;
    });
    if (found == tiles_.end()) {
      while (!tiles_.empty() && (held_bytes_ + place.bytes() > most_held_bytes || tiles_.size() > 1024))
        drop(std::prev(tiles_.end()));
      found = tiles_.insert(tiles_.begin(), std::make_shared<tile>());
      (*found)->grid = &grid;
      (*found)->place = place;
      held_bytes_ += place.bytes();
    }
    std::shared_ptr<tile> claimed = *found;
    claimed->claimed_bytes += bytes;
    if (claimed->claimed_bytes >= place.bytes()) drop(found);
    return claimed;
  }

  void drop(std::list<std::shared_ptr<tile>>::iterator held) const {
    held_bytes_ -= (*held)->place.bytes();
    tiles_.erase(held);
  }

  /// Unless it `waits`, it gives up on a tile that another thread is filling, so as to fill the next.
  bool take(tile& from, const rectangle& wanted, std::byte* to, bool waits) const {
    std::unique_lock lock(from.filling, std::defer_lock);
    if (waits) lock.lock();
    if (!waits && !lock.try_lock()) return false;
    if (!from.bytes) {
      auto bytes = std::make_unique_for_overwrite<std::byte[]>(from.place.bytes());
      read_directly(*from.grid, from.place, bytes.get());
      from.bytes = std::move(bytes);
    }
    lock.unlock();
    const rectangle both = overlap(from.place, wanted);
    const std::size_t stride = from.place.width();
    const std::byte* line = &from.bytes[((both.top - from.place.top) * stride) + both.left - from.place.left];
    to += ((both.top - wanted.top) * wanted.width()) + both.left - wanted.left;
    for (std::size_t i = 0; i < both.bottom - both.top; ++i)
      std::memcpy(to + (i * wanted.width()), line + (i * stride), both.width());
    return true;
  }

  const tensor_source& source_;
  mutable std::mutex mutex_;
  mutable std::list<std::shared_ptr<tile>> tiles_;  ///< The newest first.
  mutable std::size_t held_bytes_ = 0;
};

}  // namespace stagecraft::detail
