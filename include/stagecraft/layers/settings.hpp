#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "stagecraft/checkpoint/config.hpp"
#include "stagecraft/kernels/common/functors.hpp"

namespace stagecraft {

/// Limits on a config, far above any published model, that keep every width and product in range.
inline constexpr int max_layers = 1024;
inline constexpr int max_heads = 4096;
inline constexpr int max_head_size = 1024;
inline constexpr int max_width = 1 << 20;
inline constexpr int max_vocabulary = 1 << 21;
inline constexpr int max_experts = 4096;
inline constexpr int max_experts_in_all = 1 << 17;

inline int read_size(const config& file, std::string_view key, int fallback, int limit) {
  const int size = file.size(key, fallback);
  if (size > limit) file.reject(key, fmt::format("at most {}", limit));
  return size;
}

inline double read_positive(const config& file, std::string_view key, std::optional<double> fallback = {}) {
  const double value = fallback ? file.get(key, *fallback) : file.get<double>(key);
  if (value <= 0) file.reject(key, "a number above 0");
  if (value < 1e-30 || value > 1e30) file.reject(key, "a number from 1e-30 to 1e30");  // It must fit a float.
  return value;
}

/// 0 if the key is null, which turns the setting off.
inline float read_unless_null(const config& file, std::string_view key, float fallback) {
  if (file.is_null(key)) return 0;
  return file.has(key) ? static_cast<float>(read_positive(file, key)) : fallback;
}

/// A float as the decimal that a config would spell it with.
inline double as_written(float value) {
  return nlohmann::json::parse(std::string_view(fmt::format("{}", value))).get<double>();
}

/// Refuses a setting that changes the result and is not implemented.
template <class T>
void require_setting(const config& file, std::string_view key, T only) {
  if (file.get(key, only) != only)
    file.reject(key, fmt::format("{}, the only setting that is implemented", only));
}

inline void require_unset(const config& file, std::string_view key) {
  if (file.has(key)) file.reject(key, "none, as this family does not implement it");
}

inline activation read_activation(const config& file, std::string_view key, const char* fallback) {
  const std::string name = file.get(key, fallback);
  if (name == "silu" || name == "swish") return {activation::silu};
  if (name == "gelu") return {activation::gelu};
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast")
    return {activation::gelu_tanh};
  if (name == "relu") return {activation::relu};
  file.reject(key, "silu, swish, gelu, gelu_new, gelu_fast, gelu_pytorch_tanh or relu");
}

constexpr std::string_view name_of(activation function) {
  constexpr std::array<std::string_view, 5> names{"identity", "silu", "gelu", "gelu_tanh", "relu"};
  return names.at(function.kind);
}

}  // namespace stagecraft
