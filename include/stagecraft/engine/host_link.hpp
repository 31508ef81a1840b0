#pragma once

#include <chrono>
#include <cstddef>
#include <cstring>
#include <functional>

#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/dispatch/bound_kernel.hpp"

namespace stagecraft {

/// The link to a back end that runs on the host.
class host_link final : public device_link {
 public:
  void to_host(const tensor& source, int rows, float* target) override {
    detail::convert(source.data, source.type, target, element_type::f32, source.elements(rows));
  }

  void from_host(const float* source, int rows, const tensor& target) override {
    detail::convert(source, element_type::f32, target.data, target.type, target.elements(rows));
  }

  void copy(void* target, const void* source, std::size_t bytes) override {
    std::memcpy(target, source, bytes);
  }

  double seconds_of(const std::function<void()>& launch) override {
    const auto start = std::chrono::steady_clock::now();
    launch();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
};

}  // namespace stagecraft
