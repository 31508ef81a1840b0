#pragma once

#include <cstddef>
#include <vector>

#include "stagecraft/kernels/cuda/runtime.cuh"

namespace stagecraft::test {

inline bool has_gpu() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0;
}

template <class T>
class device_array {
 public:
  /// Every byte is `fill`; 0xff makes NaN.
  explicit device_array(std::size_t size, int fill = 0) : size_(size) {
    void* memory = nullptr;
    cuda_kernels::check(cudaMalloc(&memory, size * sizeof(T)), "allocating");
    data_.reset(static_cast<T*>(memory));
    cuda_kernels::check(cudaMemset(memory, fill, size * sizeof(T)), "filling");
    cuda_kernels::check(cudaDeviceSynchronize(), "filling");
  }
  explicit device_array(const std::vector<T>& values) : device_array(values.size()) {
    cuda_kernels::check(cudaMemcpy(data(), values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice),
                        "copying");
    cuda_kernels::check(cudaDeviceSynchronize(), "copying");
  }

  [[nodiscard]] T* data() const { return data_.get(); }
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size_);
    cuda_kernels::check(cudaDeviceSynchronize(), "running");
    cuda_kernels::check(cudaMemcpy(values.data(), data(), size_ * sizeof(T), cudaMemcpyDeviceToHost),
                        "copying");
    return values;
  }

 private:
  cuda_kernels::owned<T*, cudaFree> data_;
  std::size_t size_;
};

}  // namespace stagecraft::test
