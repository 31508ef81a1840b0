#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

namespace stagecraft {

using packet = std::vector<std::byte>;

/// One rank's way to send packets to the others. No call blocks, and one thread at a time makes them.
class transport {
 public:
  transport() = default;
  transport(const transport&) = delete;
  transport& operator=(const transport&) = delete;
  virtual ~transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Packets to one rank arrive in order.
  virtual void send(int to, std::shared_ptr<const packet> bytes) = 0;
  /// The next packet from a rank, if all of it has arrived.
  virtual std::optional<packet> poll(int from) = 0;
  /// Moves packets on. False once all have left, and none is half received.
  virtual bool keep_sending() { return false; }

  /// Says that some rank may never answer again, and that packets of a failed job may still arrive.
  void abandon() noexcept { abandoned_ = true; }
  [[nodiscard]] bool is_abandoned() const noexcept { return abandoned_; }

 private:
  bool abandoned_ = false;
};

}  // namespace stagecraft
