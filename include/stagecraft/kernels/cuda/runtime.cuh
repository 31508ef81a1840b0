#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>
#include <string_view>
#include <type_traits>

#include "stagecraft/core/require.hpp"

/// Owners of CUDA's handles, and its errors as exceptions.
namespace stagecraft::cuda_kernels {

inline void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the caller's own next check would find it.
  fail("cuda: {} failed: {}", doing, cudaGetErrorString(status));
}

template <auto Destroy>
struct destroy_with {
  void operator()(auto* handle) const { static_cast<void>(Destroy(handle)); }
};

template <class Handle, auto Destroy>
using owned = std::unique_ptr<std::remove_pointer_t<Handle>, destroy_with<Destroy>>;

using owned_stream = owned<cudaStream_t, cudaStreamDestroy>;
using owned_event = owned<cudaEvent_t, cudaEventDestroy>;
using owned_graph = owned<cudaGraphExec_t, cudaGraphExecDestroy>;
using pinned_memory = owned<std::byte*, cudaFreeHost>;

inline owned_stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return owned_stream(stream);
}

inline owned_event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return owned_event(event);
}

/// Host memory that kernels can address too.
inline pinned_memory allocate_pinned(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped),
        fmt::format("pinning {} bytes of host memory", bytes));
  return pinned_memory(static_cast<std::byte*>(memory));
}

/// Records what `enqueue` puts on `stream`. Other threads may use CUDA meanwhile.
inline owned_graph capture(cudaStream_t stream, const auto& enqueue) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) static_cast<void>(cudaGraphDestroy(graph));
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "capturing a graph");
  const owned<cudaGraph_t, cudaGraphDestroy> recording(graph);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph), "instantiating a graph");
  return owned_graph(executable);
}

/// Makes a device current for a scope, and gives the caller's back.
class device_scope {
 public:
  explicit device_scope(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current device");
    if (device_ != previous_) check(cudaSetDevice(device_), "selecting the device");
  }
  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;
  ~device_scope() {
    if (device_ != previous_) static_cast<void>(cudaSetDevice(previous_));
  }

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace stagecraft::cuda_kernels
