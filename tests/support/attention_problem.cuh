#pragma once

#include "stagecraft/kernels/cuda/attention.cuh"
#include "support/device_array.cuh"
#include "support/ragged_batch.hpp"

/// Buffers and batches for calling the attention kernels without a model.
namespace stagecraft::test {

template <class T>
inline constexpr element_type type_of = cuda_kernels::is_bf16<T> ? element_type::bf16 : element_type::f16;

}  // namespace stagecraft::test
