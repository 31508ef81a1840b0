#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace stagecraft {

using token_id = std::int32_t;

/// How the numbers of a tensor are stored.
enum class element_type : std::uint8_t { f32, bf16, f16 };

constexpr std::size_t size_of(element_type type) { return type == element_type::f32 ? 4 : 2; }

/// The spelling that `config.json` uses.
constexpr std::string_view name_of(element_type type) {
  if (type == element_type::f32) return "float32";
  return type == element_type::bf16 ? "bfloat16" : "float16";
}

}  // namespace stagecraft
