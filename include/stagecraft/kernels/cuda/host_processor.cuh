#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <exception>
#include <functional>
#include <span>
#include <utility>

#include "stagecraft/kernels/cuda/runtime.cuh"

namespace stagecraft::cuda_kernels {

/// Edits rows of logits on the host, in the order of a stream. It serves one stream at a time, and must
/// outlive the work and the graphs that use it.
class host_processor {
 public:
  /// `edit(row, logits)` runs on a thread of CUDA's, and so must not call CUDA.
  host_processor(int rows, int vocabulary, std::function<void(int, std::span<float>)> edit)
      : rows_(rows), vocabulary_(vocabulary), edit_(std::move(edit)) {
    require(rows >= 1 && vocabulary >= 1, "sampling: a host processor cannot have {} rows of {} logits", rows,
            vocabulary);
    staging_ = allocate_pinned(sizeof(float) * rows * vocabulary);
  }
  host_processor(const host_processor&) = delete;
  host_processor& operator=(const host_processor&) = delete;

  /// Copies dense rows from the device, edits them and copies them back. The call does not wait.
  void enqueue(float* logits, int rows, int vocabulary, cudaStream_t stream) {
    require(rows == rows_ && vocabulary == vocabulary_,
            "sampling: the call has {} rows of {} logits; its host processor was made for {} of {}", rows,
            vocabulary, rows_, vocabulary_);
    const std::size_t bytes = sizeof(float) * rows * vocabulary;
    check(cudaMemcpyAsync(staging_.get(), logits, bytes, cudaMemcpyDeviceToHost, stream), "copying logits");
    check(cudaLaunchHostFunc(stream, edit_rows, this), "queueing a host processor");
    check(cudaMemcpyAsync(logits, staging_.get(), bytes, cudaMemcpyHostToDevice, stream), "copying logits");
  }

  /// Once the stream has finished, throws the first exception of `edit` since the last call, if there was
  /// one. A row for which it threw draws `no_token`.
  void rethrow() {
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  static void edit_rows(void* object) {
    host_processor& self = *static_cast<host_processor*>(object);
    const std::size_t width = self.vocabulary_;
    for (int row = 0; row < self.rows_; ++row) {
      const std::span logits(reinterpret_cast<float*>(self.staging_.get()) + (row * width), width);
      try {
        self.edit_(row, logits);
      } catch (...) {
        if (!self.failure_) self.failure_ = std::current_exception();
        std::ranges::fill(logits, NAN);
      }
    }
  }

  int rows_;
  int vocabulary_;
  std::function<void(int, std::span<float>)> edit_;
  pinned_memory staging_;
  std::exception_ptr failure_;
};

}  // namespace stagecraft::cuda_kernels
