#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>
#include <vector>

#include "stagecraft/checkpoint/safetensors.hpp"

namespace stagecraft {

/// One safetensors file of any name, as `load_options::extra_weights` takes it.
inline std::shared_ptr<const tensor_source> open_safetensors(const std::filesystem::path& path) {
  return std::make_shared<detail::checkpoint_files>(detail::read_safetensors_header, path);
}

/// Writes all of a source's tensors. A file that is already there stays as it is if this fails.
inline void save_safetensors(const std::filesystem::path& path, const tensor_source& source) {
  nlohmann::json header = nlohmann::json::object();
  std::uint64_t end = 0;
  for (const std::string& name : source.names()) {
    const tensor_info about = source.info(name);
    header[name] = {{"dtype", raw_tensor_info::of(about).dtype},
                    {"shape", about.shape},
                    {"data_offsets", {end, end + about.size_bytes()}}};
    end += about.size_bytes();
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t text_bytes = text.size();

  const std::filesystem::path partial = path.string() + ".partial";
  std::ofstream file(partial, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&text_bytes), sizeof(text_bytes)) << text;
  for (const std::string& name : source.names()) {
    std::vector<std::byte> bytes(source.info(name).size_bytes());
    source.read(name, 0, bytes);
    file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }
  file.close();
  std::error_code problem = file ? std::error_code() : std::error_code(errno, std::generic_category());
  if (file) std::filesystem::rename(partial, path, problem);
  if (file && !problem) return;
  std::error_code ignored;
  std::filesystem::remove(partial, ignored);
  fail("cannot write {}: {}", path.string(), problem.message());
}

}  // namespace stagecraft
