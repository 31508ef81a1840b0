#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace stagecraft {

/// One run of a group of operations.
struct group_measure {
  std::string_view name;
  int tokens = 0;  ///< Of the step.
  double seconds = 0;
  std::size_t bytes = 0;  ///< The weights, inputs, outputs and cache that it must move.
};

/// Receives nested, named ranges of work.
class profiler {
 public:
  profiler() = default;
  profiler(const profiler&) = delete;
  profiler& operator=(const profiler&) = delete;
  virtual ~profiler() = default;

  virtual void push(const std::string& name) = 0;
  virtual void pop() noexcept = 0;

  /// If so, each group runs alone, and `measured` is called before its range ends.
  [[nodiscard]] virtual bool measures() const { return false; }
  virtual void measured(const group_measure& /*group*/) {}
};

/// One range, named `prefix` + `name`, open for the life of this object. Does nothing without a profiler.
class profile_range {
 public:
  profile_range(profiler* target, std::string_view prefix, std::string_view name) : target_(target) {
    if (target_ != nullptr) target_->push(std::string(prefix).append(name));
  }
  profile_range(const profile_range&) = delete;
  profile_range& operator=(const profile_range&) = delete;
  ~profile_range() {
    if (target_ != nullptr) target_->pop();
  }

 private:
  profiler* target_;
};

}  // namespace stagecraft
