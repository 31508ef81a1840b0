#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "support/files.hpp"

namespace stagecraft::test {

/// The names of the fixtures that make_zoo_fixtures.py wrote, which are those with no tokenizer.
inline std::vector<std::string> zoo_fixtures() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(fixture_folder(""))) {
    if (exists(entry.path() / "config.json") && !exists(entry.path() / "tokenizer.json"))
      names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

}  // namespace stagecraft::test
