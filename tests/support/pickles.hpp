#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/safetensors.hpp"

// Pieces of pickles, for files that torch.save would not write and for models too large to commit twice.
namespace stagecraft::test::pickled {

inline std::string little_endian(auto number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

inline std::string text(std::string_view value) {
  return "X" + little_endian(static_cast<std::uint32_t>(value.size())).append(value);
}

inline std::string integer(std::int64_t value) { return "\x8A\x08" + little_endian(value); }

inline std::string integers(const std::vector<std::int64_t>& values) {
  std::string tuple = "(";
  for (const std::int64_t value : values) tuple += integer(value);
  return tuple + "t";
}

/// A view of the storage named `key`.
inline std::string tensor(std::string_view key, const std::string& type, std::int64_t offset,
                          const std::vector<std::int64_t>& shape, const std::vector<std::int64_t>& strides) {
  return "ctorch._utils\n_rebuild_tensor_v2\n((" + text("storage") + "ctorch\n" + type + "Storage\n" +
         text(key) + text("cpu") + integer(0) + "NtQ" + integer(offset) + integers(shape) +
         integers(strides) + "\x89NtR";
}

/// What comes before the state dict in the format before PyTorch 1.6.
inline const std::string legacy_start =
    "\x80\x02\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19." + integer(1001) + ".}.";

inline std::string legacy_file(const raw_tensors& tensors) {
  const std::map<std::string, std::string> types = {{"F32", "Float"}, {"F16", "Half"}, {"BF16", "BFloat16"}};
  std::string state = "}(";
  std::string keys = "](";
  std::string data;
  for (const auto& [name, each] : tensors) {
    std::vector<std::int64_t> strides(each.shape.size());
    std::int64_t count = 1;
    for (std::size_t axis = strides.size(); axis-- > 0; count *= each.shape[axis]) strides[axis] = count;
    state += text(name) + tensor(name, types.at(each.dtype), 0, each.shape, strides);
    keys += text(name);
    data += little_endian(count) + each.bytes;
  }
  return legacy_start + state + "u." + keys + "e." + data;
}

}  // namespace stagecraft::test::pickled
