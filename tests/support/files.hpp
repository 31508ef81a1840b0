#pragma once

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>

namespace stagecraft::test {

/// A new, empty folder, removed with all that it holds when this object dies.
class temporary_folder {
 public:
  temporary_folder() {
    std::string name = (std::filesystem::temp_directory_path() / "stagecraft-XXXXXX").string();
    if (::mkdtemp(name.data()) == nullptr) throw std::system_error(errno, std::generic_category(), name);
    path_ = name;
  }
  temporary_folder(const temporary_folder&) = delete;
  temporary_folder& operator=(const temporary_folder&) = delete;
  ~temporary_folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// The tiny checkpoint of a family or a variant, such as "llama" or "opt_350m".
inline std::filesystem::path fixture_folder(std::string_view family) {
  return std::filesystem::path(STAGECRAFT_SOURCE_DIR) / "tests" / "fixtures" / family;
}

/// An adapter that make_checkpoint_fixtures.py wrote, such as "llama-plain".
inline std::filesystem::path adapter_folder(std::string_view name) {
  return std::filesystem::path(STAGECRAFT_SOURCE_DIR) / "tests" / "checkpoint" / "fixtures" / name;
}

/// Creates any missing parent folders.
inline void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes << std::flush)) throw std::system_error(errno, std::generic_category(), path.string());
}

inline std::string read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::system_error(errno, std::generic_category(), path.string());
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

}  // namespace stagecraft::test
