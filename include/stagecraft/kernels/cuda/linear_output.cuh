#pragma once

#include "stagecraft/kernels/common/calls.hpp"
#include "stagecraft/kernels/common/gpu_layout.hpp"
#include "stagecraft/kernels/cuda/thread.cuh"

namespace stagecraft::cuda_kernels {

/// The tiles of one matrix. A weight may stack several.
template <class Tail>
__host__ __device__ int tiles_of(const linear_call<Tail>& call) {
  return ceil_div(call.output.width, call.tail.paired ? 8 : gpu_layout::tile_rows);
}

/// Whether `finish_vector` can write it.
__host__ __device__ inline bool has_vectors(const tensor& output) {
  return output.type != element_type::f32 && output.width % 8 == 0;
}

/// Applies a tail to eight neighbouring values, and stores them from `column` on.
template <class T, class Tail>
__device__ void finish_vector(const Tail& tail, const T* given, const T* given_partners, const tensor& output,
                              int row, int column) {
  float values[8];
  float partners[8];
  float residuals[8] = {};
  if (tail.residual.width > 0) load8(tail.residual.template row<T>(row) + column, residuals);
  load8(given, values);
  load8(given_partners, partners);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = tail(values[i], partners[i], residuals[i], [](float exact) { return round_to<T>(exact); });
  store8(output.row<T>(row) + column, values);
}

/// One column of a linear's output, from its sums to its store. A tile of 16 weight rows makes 16 columns,
/// or 8 if it is paired: then the partner of row `r` is row `r + 8`.
template <class T, class Tail>
class output_column {
 public:
  __device__ static int per_tile(const linear_call<Tail>& call) {
    return call.tail.paired ? 8 : gpu_layout::tile_rows;
  }

  __device__ output_column(const linear_call<Tail>& call, int column)
      : access_(call.output), column_(column) {
    if (call.bias == nullptr || !exists(call)) return;
    const T* bias = static_cast<const T*>(call.bias) + column;
    bias_ = bias[0];
    if (call.tail.paired) partner_bias_ = bias[call.output.width];
  }

  [[nodiscard]] __device__ bool exists(const linear_call<Tail>& call) const {
    return column_ < call.output.width;
  }

  /// Separate from `store`, so that the load can be under way early.
  [[nodiscard]] __device__ float residual(const linear_call<Tail>& call, int token) const {
    return call.tail.residual.width > 0 ? access_.load(call.tail.residual, token, column_) : 0;
  }

  __device__ void store(const linear_call<Tail>& call, int token, float sum, float partner_sum,
                        float residual) const {
    access_.store(call.output, token, column_,
                  call.tail(sum + static_cast<float>(bias_), partner_sum + static_cast<float>(partner_bias_),
                            residual, access_));
  }

 private:
  element_access<T> access_;
  int column_;
  T bias_ = 0;
  T partner_bias_ = 0;
};

}  // namespace stagecraft::cuda_kernels
