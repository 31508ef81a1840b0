#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "stagecraft/core/tensor_rows.hpp"

namespace stagecraft {

namespace detail {

constexpr DLDataType dlpack_type(element_type type) {
  return {static_cast<std::uint8_t>(type == element_type::bf16 ? kDLBfloat : kDLFloat),
          static_cast<std::uint8_t>(8 * size_of(type)), 1};
}

struct dlpack_deleter {
  void operator()(DLManagedTensor* managed) const { managed->deleter(managed); }
};

}  // namespace detail

/// Owns the description, not the memory. `release()` it to a consumer that calls its deleter.
using dlpack_view = std::unique_ptr<DLManagedTensor, detail::dlpack_deleter>;

inline dlpack_view to_dlpack(const tensor& values, int rows, DLDevice device = {kDLCPU, 0}) {
  struct description {
    DLManagedTensor managed;
    std::array<std::int64_t, 2> shape;
    std::array<std::int64_t, 2> strides;
  };
  auto* held = new description{
      {{values.data, device, 2, detail::dlpack_type(values.type), nullptr, nullptr, 0}, nullptr, nullptr},
      {rows, values.width},
      {values.width, 1}};
  held->managed.dl_tensor.shape = held->shape.data();
  held->managed.dl_tensor.strides = held->strides.data();
  held->managed.manager_ctx = held;
  held->managed.deleter = [](DLManagedTensor* self) { delete static_cast<description*>(self->manager_ctx); };
  return dlpack_view(&held->managed);
}

/// The last axis is the width, and the others make the rows. The caller knows the device.
inline tensor_rows from_dlpack(const DLTensor& source) {
  require(source.ndim > 0, "the DLPack tensor has no axis");
  std::int64_t elements = 1;
  for (int axis = source.ndim; axis-- > 0; elements *= source.shape[axis]) {
    require_between("an extent of the DLPack tensor", source.shape[axis], 0,
                    elements > 0 ? INT64_MAX / elements : INT64_MAX);
    require(source.strides == nullptr || source.shape[axis] <= 1 || elements == 0 ||
                source.strides[axis] == elements,
            "the DLPack tensor must be row-major, with no gaps; axis {} is not", axis);
  }
  for (const element_type type : std::array{element_type::f32, element_type::bf16, element_type::f16}) {
    const DLDataType known = detail::dlpack_type(type);
    if (source.dtype.code == known.code && source.dtype.bits == known.bits && source.dtype.lanes == 1)
      return rows_at(static_cast<std::byte*>(source.data) + source.byte_offset, type, elements,
                     source.shape[source.ndim - 1]);
  }
  fail("the DLPack tensor has type code {} with {} bits; expected float32, bfloat16 or float16",
       source.dtype.code, source.dtype.bits);
}

}  // namespace stagecraft
