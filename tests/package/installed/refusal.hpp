#pragma once

#include "stagecraft/api/load.hpp"

struct tiny_shape {
  static constexpr int head_dim = 64;
  static constexpr auto dtype = stagecraft::element_type::bf16;
  static constexpr stagecraft::shape_field fields[] = {{"hidden_size", "96"}};
};

// Static, so that each file keeps the `load_folder` that its compiler gives it.
[[maybe_unused]] static std::string refusal(const std::string& folder) try {
  stagecraft::load_folder<stagecraft::llama, tiny_shape>(folder, {.device = 1000});
  return "";
} catch (const stagecraft::error& problem) {
  return problem.what();
}
