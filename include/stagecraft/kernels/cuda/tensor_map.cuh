#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "stagecraft/kernels/cuda/async.cuh"
#include "stagecraft/kernels/cuda/runtime.cuh"

/// Rectangles of a matrix, fetched by Hopper's copy engine.
namespace stagecraft::cuda_kernels {

struct matrix_boxes {
  const void* data;
  CUtensorMapDataType type;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_bytes;
  int box_rows;
  int box_columns;
  CUtensorMapSwizzle swizzle;
};

/// The parts of a box that lie outside the matrix arrive as zeros.
inline CUtensorMap map_boxes(const matrix_boxes& matrix) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const std::array sizes{static_cast<cuuint64_t>(matrix.columns), static_cast<cuuint64_t>(matrix.rows)};
  const auto stride = static_cast<cuuint64_t>(matrix.row_bytes);
  const std::array box{static_cast<cuuint32_t>(matrix.box_columns), static_cast<cuuint32_t>(matrix.box_rows)};
  constexpr std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  require(encode != nullptr &&
              encode(&map, matrix.type, 2, const_cast<void*>(matrix.data), sizes.data(), &stride, box.data(),
                     steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, matrix.swizzle,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS,
          "cuda: the copy engine cannot address {} rows of {} bytes at {}", matrix.rows, matrix.row_bytes,
          matrix.data);
  return map;
}

#if __CUDA_ARCH__ >= 900

/// `map` is a `__grid_constant__` parameter.
__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// As `copy_bulk`.
__device__ inline void copy_box(void* target, const CUtensorMap& map, int row, int column,
                                phase_barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(done.address())
      : "memory");
}

__device__ inline void copy_box(void* target, const CUtensorMap& map, int row, int column, phase_barrier done,
                                std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(done.address()), "l"(policy)
      : "memory");
}

/// The same, to one place and one barrier in both blocks of a cluster of two.
__device__ inline void copy_box_to_pair(void* target, const CUtensorMap& map, int row, int column,
                                        phase_barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(done.address()), "h"(std::uint16_t{3})
      : "memory");
}

/// The part of the box that lies outside the matrix is dropped.
__device__ inline void store_box(const void* source, const CUtensorMap& map, int row, int column) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; "
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(shared_address(source))
      : "memory");
}

/// Waits until this thread's stores have read their shared memory.
__device__ inline void finish_box_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

#endif

}  // namespace stagecraft::cuda_kernels
