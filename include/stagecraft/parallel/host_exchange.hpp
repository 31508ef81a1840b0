#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <deque>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/kernels/cpu/portable.hpp"
#include "stagecraft/parallel/communicator.hpp"
#include "stagecraft/parallel/rank_grid.hpp"

namespace stagecraft {

/// Carries any back end's tensors through the host's memory. Each tensor rank sends its part to all the
/// others, and adds the parts in fp32 in the order of their ranks. So all get the same bits, in any batch.
class host_exchange final : public exchange {
 public:
  /// The communicator must outlive its transfers.
  host_exchange(communicator& ranks, const rank_grid& grid)
      : ranks_(ranks), grid_(grid), peers_(grid.tensor_peers()) {}

  void start(const transfer& moved, const any_step& on) override {
    if (moved.what == transfer::kind::receive) return;
    packet own;
    own.reserve(bytes_of(moved.values, on) + 1);
    own.resize(bytes_of(moved.values, on));
    on.link->copy(own.data(), moved.values.data, own.size());
    if (moved.what == transfer::kind::send) return ranks_.send(grid_.next(), topic::tensors, std::move(own));
    started_.push_back(ranks_.send(peers_, topic::tensors, std::move(own)));
  }

  void finish(const transfer& moved, const any_step& on) override {
    if (moved.what == transfer::kind::send) return;
    const std::size_t bytes = bytes_of(moved.values, on);
    if (moved.what == transfer::kind::receive)
      return on.link->copy(moved.values.data, receive(grid_.previous(), bytes).data(), bytes);
    std::vector<packet> theirs;
    std::vector<const std::byte*> parts;
    parts.reserve(grid_.tensor_ranks);
    for (const int peer : peers_) parts.push_back(theirs.emplace_back(receive(peer, bytes)).data());
    parts.insert(parts.begin() + grid_.tensor_rank(), started_.front()->data());
    const int rows = on.batch->rows_of(moved.values);
    if (moved.what == transfer::kind::gather && moved.scratch == nullptr) {
      join(parts, moved, rows, static_cast<std::byte*>(moved.whole.data));  // It is on the host.
    } else {
      whole_.resize(std::max(whole_.size(), bytes_of(moved.whole, on)));
      moved.what == transfer::kind::sum ? add(parts, moved.values.type, bytes)
                                        : join(parts, moved, rows, whole_.data());
      on.link->copy(moved.whole.data, whole_.data(), bytes_of(moved.whole, on));
    }
    started_.pop_front();
  }

  void note_progress() override { ranks_.note_progress(); }

 private:
  static std::size_t bytes_of(const tensor& values, const any_step& on) {
    return values.elements(on.batch->rows_of(values)) * size_of(values.type);
  }

  packet receive(int from, std::size_t bytes) {
    packet arrived = ranks_.receive(from, topic::tensors);
    require(arrived.size() == bytes, "rank {} sent a tensor of {} bytes, and {} were expected", from,
            arrived.size(), bytes);
    return arrived;
  }

  void add(std::span<const std::byte* const> parts, element_type type, std::size_t bytes) {
    using cpu_kernels::portable;
    const auto sum_of = [&](const auto& address) {
      auto sum = cpu_kernels::load_as<portable>(type, address(parts.front()));
      for (const std::byte* part : parts.subspan(1))
        sum = sum + cpu_kernels::load_as<portable>(type, address(part));
      return sum;
    };
    const std::size_t step = portable::lanes * size_of(type);
    std::size_t done = 0;
    for (; done + step <= bytes; done += step)
      cpu_kernels::store_as(type, sum_of([&](const std::byte* part) { return part + done; }), &whole_[done]);
    if (done == bytes) return;
    std::array<float, portable::lanes> rest{};
    const auto padded = [&](const std::byte* part) {
      return std::memcpy(rest.data(), part + done, bytes - done);
    };
    cpu_kernels::store_as(type, sum_of(padded), rest.data());
    std::memcpy(&whole_[done], rest.data(), bytes - done);
  }

  static void join(std::span<const std::byte* const> parts, const transfer& moved, int rows,
                   std::byte* whole) {
    const std::size_t part_bytes = moved.values.width * size_of(moved.values.type);
    const std::size_t row_bytes = moved.whole.width * size_of(moved.values.type);
    for (int row = 0; row < rows; ++row) {
      for (std::size_t done = 0; done < row_bytes; done += part_bytes) {
        std::memcpy(whole + (row * row_bytes) + done, parts[done / part_bytes] + (row * part_bytes),
                    std::min(part_bytes, row_bytes - done));
      }
    }
  }

  communicator& ranks_;
  rank_grid grid_;
  std::vector<int> peers_;
  std::deque<std::shared_ptr<const packet>> started_;  ///< This rank's parts of the transfers under way.
  packet whole_;
};

}  // namespace stagecraft
