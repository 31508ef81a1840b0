#pragma once

#include <filesystem>

#include "stagecraft/checkpoint/config.hpp"

namespace stagecraft::detail {

/// Empty if the folder has none.
inline config read_generation_config(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "generation_config.json";
  return std::filesystem::exists(std::filesystem::symlink_status(path)) ? config::from_file(path) : config();
}

}  // namespace stagecraft::detail
