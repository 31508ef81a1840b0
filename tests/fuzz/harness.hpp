#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string_view>

#include "stagecraft/core/error.hpp"
#include "support/files.hpp"

namespace stagecraft::test {

/// Saves the fuzzer's input as `name` in an otherwise empty folder and calls `use(folder)`. An `error` is a
/// proper refusal; any other exception ends the run as a finding.
template <class Use>
int try_as_file(const std::uint8_t* data, std::size_t size, const char* name, const Use& use) {
  static const temporary_folder folder;
  std::filesystem::remove(folder / name);  // Some file systems flush a file that is overwritten.
  write_file(folder / name, std::string_view(reinterpret_cast<const char*>(data), size));
  try {
    use(folder.path());
  } catch (const error&) {
    return 0;
  }
  return 0;
}

}  // namespace stagecraft::test
