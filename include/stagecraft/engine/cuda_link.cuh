#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "stagecraft/checkpoint/float_conversion.hpp"
#include "stagecraft/dispatch/bound_kernel.hpp"
#include "stagecraft/kernels/cuda/launch.cuh"

namespace stagecraft {

/// The link to the GPU that a launcher feeds. Its device must be current.
class cuda_link final : public device_link {
 public:
  explicit cuda_link(cuda_kernels::launcher& queue) : queue_(queue) {}

  /// Waits for the kernels so far, and then for the copy.
  void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind direction) {
    cuda_kernels::check(cudaMemcpyAsync(target, source, bytes, direction, queue_.stream()),
                        "copying a tensor");
    cuda_kernels::check(cudaStreamSynchronize(queue_.stream()), "running a step");
    queue_.break_chain();
  }

  void copy(void* target, const void* source, std::size_t bytes) override {
    copy(target, source, bytes, cudaMemcpyDefault);
  }

  void* stream() override {
    queue_.break_chain();
    return queue_.stream();
  }

  void to_host(const tensor& source, int rows, float* target) override {
    std::vector<std::byte> stored(source.elements(rows) * size_of(source.type));
    copy(stored.data(), source.data, stored.size(), cudaMemcpyDeviceToHost);
    detail::convert(stored.data(), source.type, target, element_type::f32, source.elements(rows));
  }

  void from_host(const float* source, int rows, const tensor& target) override {
    std::vector<std::byte> stored(target.elements(rows) * size_of(target.type));
    detail::convert(source, element_type::f32, stored.data(), target.type, target.elements(rows));
    copy(target.data, stored.data(), stored.size(), cudaMemcpyHostToDevice);
  }

  double seconds_of(const std::function<void()>& launch) override {
    const cuda_kernels::owned_event start = mark();
    launch();
    const cuda_kernels::owned_event end = mark();
    cuda_kernels::check(cudaEventSynchronize(end.get()), "running a step");
    float milliseconds = 0;
    cuda_kernels::check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "timing a kernel");
    return milliseconds / 1000.0;
  }

 private:
  cuda_kernels::owned_event mark() {
    cudaEvent_t created = nullptr;
    cuda_kernels::check(cudaEventCreate(&created), "creating an event");
    cuda_kernels::owned_event event(created);
    cuda_kernels::check(cudaEventRecord(created, queue_.stream()), "timing a kernel");
    queue_.break_chain();
    return event;
  }

  cuda_kernels::launcher& queue_;
};

}  // namespace stagecraft
