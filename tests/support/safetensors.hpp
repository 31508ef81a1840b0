#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "stagecraft/checkpoint/tensor_source.hpp"
#include "stagecraft/core/require.hpp"
#include "support/files.hpp"

namespace stagecraft::test {

struct raw_tensor {
  std::string dtype;  ///< As safetensors spells it: "F32", "BF16", "U8".
  std::vector<std::int64_t> shape;
  std::string bytes;

  bool operator==(const raw_tensor&) const = default;
};

using raw_tensors = std::map<std::string, raw_tensor>;

inline raw_tensor f32_tensor(const std::vector<std::int64_t>& shape, const std::vector<float>& values) {
  return {"F32", shape, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)}};
}

/// A safetensors file with exactly this header and data, valid or not.
inline std::string safetensors_bytes(std::string_view header, std::string_view data) {
  const std::uint64_t header_bytes = header.size();
  return std::string(reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes)
      .append(header)
      .append(data);
}

inline std::string safetensors_bytes(const raw_tensors& tensors) {
  auto header = nlohmann::json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data += tensor.bytes;
  }
  return safetensors_bytes(header.dump(), data);
}

inline void write_safetensors(const std::filesystem::path& path, const raw_tensors& tensors) {
  write_file(path, safetensors_bytes(tensors));
}

inline std::size_t element_count(const tensor_info& info) {
  std::size_t count = 1;
  for (const std::int64_t extent : info.shape) count *= static_cast<std::size_t>(extent);
  return count;
}

inline raw_tensor read_tensor(const tensor_source& source, const std::string& name) {
  const std::map<element_type, std::string> dtypes = {
      {element_type::f32, "F32"}, {element_type::bf16, "BF16"}, {element_type::f16, "F16"}};
  const tensor_info info = source.info(name);
  std::string bytes(element_count(info) * size_of(info.type), '\0');
  source.read(name, 0, std::as_writable_bytes(std::span(bytes.data(), bytes.size())));
  return {dtypes.at(info.type), info.shape, bytes};
}

/// Everything in `source`, for a test to change and write out again.
inline raw_tensors read_tensors(const tensor_source& source) {
  raw_tensors tensors;
  for (const auto& name : source.names()) tensors[name] = read_tensor(source, name);
  return tensors;
}

inline std::vector<float> read_floats(const tensor_source& source, const std::string& name) {
  const tensor_info info = source.info(name);
  require(info.type == element_type::f32, "{} is {}; expected float32", name, name_of(info.type));
  std::vector<float> values(element_count(info));
  source.read(name, 0, std::as_writable_bytes(std::span(values.data(), values.size())));
  return values;
}

}  // namespace stagecraft::test
