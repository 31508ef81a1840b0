#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/core/element_type.hpp"
#include "stagecraft/core/require.hpp"
#include "stagecraft/core/weight_coding.hpp"

namespace stagecraft {

struct tensor_info {
  element_type type = element_type::f32;
  std::vector<std::int64_t> shape;

  [[nodiscard]] std::uint64_t size_bytes() const {
    std::uint64_t bytes = size_of(type);
    for (const std::int64_t extent : shape) bytes *= extent;
    return bytes;
  }
};

/// A tensor of any type.
struct raw_tensor_info {
  std::string dtype;  ///< As safetensors spells it.
  std::vector<std::int64_t> shape;

  static raw_tensor_info of(const tensor_info& about) {
    const char* half = about.type == element_type::bf16 ? "BF16" : "F16";
    return {about.type == element_type::f32 ? "F32" : half, about.shape};
  }
};

namespace detail {

/// For `tensor_source::read`.
inline void require_inside(const std::string& name, std::uint64_t size_bytes, std::uint64_t offset_bytes,
                           std::size_t count_bytes) {
  require(offset_bytes <= size_bytes && count_bytes <= size_bytes - offset_bytes,
          "cannot read {} bytes at offset {} of tensor {}, which has {}", count_bytes, offset_bytes, name,
          size_bytes);
}

}  // namespace detail

/// Named, row-major tensors to load weights from. Every member may be called from several threads at once.
class tensor_source {
 public:
  tensor_source() = default;
  tensor_source(const tensor_source&) = delete;
  tensor_source& operator=(const tensor_source&) = delete;
  virtual ~tensor_source() = default;

  /// The names of all tensors, sorted.
  [[nodiscard]] virtual std::vector<std::string> names() const = 0;

  [[nodiscard]] virtual bool contains(const std::string& name) const = 0;

  /// Throws, naming the tensor, if it is missing or is not stored as an `element_type`.
  [[nodiscard]] virtual tensor_info info(const std::string& name) const = 0;

  /// Also describes integers and 8-bit floats, which `read` gives as they are stored.
  [[nodiscard]] virtual raw_tensor_info raw_info(const std::string& name) const {
    return raw_tensor_info::of(info(name));
  }

  /// Fills `bytes` from the tensor's data, starting `offset_bytes` into it.
  virtual void read(const std::string& name, std::uint64_t offset_bytes,
                    std::span<std::byte> bytes) const = 0;

  /// Whether the tensor is a quantised matrix, which `info` and `read` give dequantised. It is then
  /// [outputs, inputs], even in a family that stores its linears transposed.
  [[nodiscard]] virtual bool is_quantized(const std::string& /*name*/) const { return false; }

  /// Set for a quantised matrix whose codes can be read.
  [[nodiscard]] virtual std::optional<matrix_coding> coding(const std::string& /*name*/) const {
    return std::nullopt;
  }

  /// Fills `to` with a rectangle of the codes, whose `first_column` starts a group unless that is a whole
  /// row.
  virtual void read_codes(const std::string& name, int /*first_row*/, int /*first_column*/,
                          const coded_rows& /*to*/) const {
    fail("tensor {} has no codes", name);
  }
};

}  // namespace stagecraft
