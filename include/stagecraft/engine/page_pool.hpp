#pragma once

#include <cstdint>
#include <list>
#include <numeric>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace stagecraft {

/// Counts the users of each page of the cache, and finds full pages by what they hold. A page that nobody
/// uses can still be found, until it is the one that has lain unused longest and another is needed.
class page_pool {
 public:
  /// A page that can be found.
  struct entry {
    int page = 0;
    std::uint64_t serial = 0;  ///< Never reused, so the key of the next page can name this one by it.
    std::uint64_t step = 0;    ///< That fills it.
  };

  explicit page_pool(int pages) : pages_(pages), free_(pages) { std::iota(free_.rbegin(), free_.rend(), 0); }

  [[nodiscard]] int available() const { return static_cast<int>(free_.size() + unused_.size()); }
  [[nodiscard]] int cached() const { return static_cast<int>(unused_.size()); }
  [[nodiscard]] bool is_shared(int page) const { return pages_[page].users > 1; }

  /// One must be available.
  int take() {
    if (free_.empty()) evict();
    const int page = free_.back();
    free_.pop_back();
    pages_[page].users = 1;
    return page;
  }

  /// Forgets the cached page that has lain unused longest.
  void evict() {
    index_.erase(index_.find(*std::exchange(pages_[unused_.front()].key, nullptr)));
    free_.push_back(unused_.front());
    unused_.pop_front();
  }

  void share(int page) {
    if (pages_[page].users++ == 0) unused_.erase(pages_[page].place);
  }

  void release(int page) {
    state& released = pages_[page];
    if (--released.users > 0) return;
    if (released.key != nullptr) {
      released.place = unused_.insert(unused_.end(), page);
    } else {
      free_.push_back(page);
    }
  }

  /// Keys are compared whole, so no two contents can be mistaken for each other.
  [[nodiscard]] std::optional<entry> find(const std::string& key) const {
    const auto found = index_.find(key);
    return found == index_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Lets a page be found, unless another already has its key. Returns the key's serial.
  std::uint64_t publish(int page, std::string key, std::uint64_t step) {
    if (pages_[page].key != nullptr) return index_.at(*pages_[page].key).serial;
    const auto [found, is_new] = index_.try_emplace(std::move(key), entry{page, ++serials_, step});
    if (is_new) pages_[page].key = &found->first;
    return found->second.serial;
  }

 private:
  struct state {
    int users = 0;
    const std::string* key = nullptr;
    std::list<int>::iterator place;
  };

  std::vector<state> pages_;
  std::vector<int> free_;
  std::list<int> unused_;
  std::unordered_map<std::string, entry> index_;
  std::uint64_t serials_ = 0;
};

}  // namespace stagecraft
