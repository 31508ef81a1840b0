#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "support/files.hpp"

namespace stagecraft::test {

/// A tiny model that make_quantized_fixtures.py wrote, such as "awq".
inline std::filesystem::path quantized_folder(const std::string& layout) {
  return adapter_folder("quantized") / layout;
}

inline std::vector<std::string> quantized_fixtures() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(quantized_folder("")))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

}  // namespace stagecraft::test
