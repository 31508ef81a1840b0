#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/core/weight.hpp"

namespace stagecraft {

/// bf16 tensors for timing a shape that has no checkpoint. Matrices and biases are normal with a deviation
/// of 0.02, read from one long pool at different offsets; norm weights are 1.
class random_weights final : public tensor_source {
 public:
  /// With `heavy_tails`, each is also multiplied by a log-normal number, which spreads their exponents a
  /// little more than those of trained weights.
  explicit random_weights(std::span<const weight_request> requests, bool heavy_tails = false)
      : pool_(pool_size) {
    for (const weight_request& request : requests) {
      for (const weight_part& part : request.parts) shapes_[part.name] = request.stored_shape(part);
    }
    std::mt19937 engine;  // The default seed, so that runs are alike.
    std::normal_distribution<float> normal(0, 0.02F);
    std::lognormal_distribution<float> factor(0, 0.4F);
    for (std::uint16_t& value : pool_) value = to_bf16(normal(engine) * (heavy_tails ? factor(engine) : 1));
  }

  [[nodiscard]] std::vector<std::string> names() const override {
    std::vector<std::string> all;
    all.reserve(shapes_.size());
    for (const auto& [name, shape] : shapes_) all.push_back(name);
    return all;
  }

  [[nodiscard]] bool contains(const std::string& name) const override { return shapes_.contains(name); }

  [[nodiscard]] tensor_info info(const std::string& name) const override {
    require(contains(name), "the random weights have no tensor {}", name);
    return {element_type::bf16, shapes_.at(name)};
  }

  void read(const std::string& name, std::uint64_t offset_bytes, std::span<std::byte> bytes) const override {
    const std::uint16_t one = to_bf16(1);
    const bool is_norm = info(name).shape.size() == 1 && name.ends_with("weight");
    const auto source = std::as_bytes(is_norm ? std::span(&one, 1) : std::span(pool_));
    std::size_t from = ((std::hash<std::string>{}(name) % pool_size * 2) + offset_bytes) % source.size();
    while (!bytes.empty()) {
      const std::size_t count = std::min(bytes.size(), source.size() - from);
      std::memcpy(bytes.data(), source.data() + from, count);
      bytes = bytes.subspan(count);
      from = 0;
    }
  }

 private:
  static constexpr std::size_t pool_size = 1'000'003;  // A prime, so that no two nearby rows are equal.

  static std::uint16_t to_bf16(float value) {
    return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(value) >> 16U);
  }

  std::map<std::string, std::vector<std::int64_t>> shapes_;
  std::vector<std::uint16_t> pool_;
};

}  // namespace stagecraft
