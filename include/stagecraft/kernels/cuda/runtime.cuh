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

/// A function of the driver, found without linking it. Null if there is none.
template <class Function>
Function* driver_function(const char* name) noexcept {
  void* address = nullptr;
  static_cast<void>(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault));
  return reinterpret_cast<Function*>(address);
}

/// Makes a device current for a scope, and gives the caller's back. It restores the context, not the device:
/// a thread that had none reports device 0, and selecting that would allocate a context there.
class device_scope {
 public:
  explicit device_scope(int device) noexcept {
    int current = 0;
    if (cudaGetDevice(&current) != cudaSuccess || current == device) return;
    if (const auto get = driver_function<int(void**)>("cuCtxGetCurrent");
        get != nullptr && get(&previous_) == 0) {
      restore_ = driver_function<int(void*)>("cuCtxSetCurrent");
    }
    static_cast<void>(cudaSetDevice(device));  // If this fails, so does the next call.
  }
  device_scope(const device_scope&) = delete;
  device_scope& operator=(const device_scope&) = delete;
  ~device_scope() {
    if (restore_ != nullptr) restore_(previous_);
  }

 private:
  void* previous_ = nullptr;
  int (*restore_)(void*) = nullptr;
};

}  // namespace stagecraft::cuda_kernels
