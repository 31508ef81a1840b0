#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <map>
#include <string_view>
#include <type_traits>
#include <utility>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/dispatch/backend.hpp"
#include "stagecraft/kernels/cuda/runtime.cuh"

namespace stagecraft::cuda_kernels {

struct launch_shape {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;  ///< Neighbouring blocks that run together and can reach each other's shared memory.
};

/// Whether a kernel may start while the one before still runs (programmatic dependent launch, on Hopper). In
/// a chain, a kernel may write nothing before `wait_for_inputs`, and read only what no kernel of the chain
/// writes: weights, the batch's arrays, and older keys and values. If the kernel before it waits before it
/// lets it start, it may also read that kernel's inputs. At least one of its blocks must wait.
enum class chaining : bool { off, on };

/// Launches kernels on one stream of the current device.
class launcher {
 public:
  explicit launcher(cudaStream_t stream, chaining mode = chaining::off) : stream_(stream), mode_(mode) {
    int device = 0;
    check(cudaGetDevice(&device), "finding the current device");
    check(cudaDeviceGetAttribute(&processors_, cudaDevAttrMultiProcessorCount, device),
          "querying the device");
    check(cudaDeviceGetAttribute(&shared_bytes_, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          "querying the device");
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  [[nodiscard]] int processors() const { return processors_; }
  [[nodiscard]] int shared_bytes() const { return shared_bytes_; }

  /// The next kernel starts only when all before it is done.
  void break_chain() { chained_ = false; }

  /// Throws if a kernel that was launched on the stream by other means could not start.
  static void check_launches(std::string_view what) { check(cudaGetLastError(), what); }

  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), const launch_shape& shape,
              const std::type_identity_t<Parameters>&... arguments) {
    std::array<cudaLaunchAttribute, 2> attributes{};
    cudaLaunchConfig_t config = configure(shape, attributes.data());
    // Code compiled for an older GPU cannot wait, even on a newer one.
    const bool waits = attributes_of(kernel).ptxVersion >= 90;
    if (std::exchange(chained_, mode_ == chaining::on) && waits) {
      cudaLaunchAttribute& overlap = attributes.at(config.numAttrs++);
      overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      overlap.val.programmaticStreamSerializationAllowed = 1;
    }
    check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
  }

  /// Prepares a kernel on first use.
  template <class... Parameters>
  const cudaFuncAttributes& attributes_of(void (*kernel)(Parameters...)) {
    return prepare(reinterpret_cast<const void*>(kernel));
  }

 private:
  cudaLaunchConfig_t configure(const launch_shape& shape, cudaLaunchAttribute* attributes) const {
    attributes->id = cudaLaunchAttributeClusterDimension;
    attributes->val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
    return {shape.blocks, dim3(shape.threads), static_cast<std::size_t>(shape.shared_bytes),
            stream_,      attributes,          shape.cluster > 1 ? 1U : 0U};
  }

  const cudaFuncAttributes& prepare(const void* kernel) {
    if (const auto known = prepared_.find(kernel); known != prepared_.end()) return known->second;
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel for this GPU");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes_ - static_cast<int>(attributes.sharedSizeBytes)),
          "reserving shared memory");
    // Kernels share a processor only if they split its memory alike.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "reserving shared memory");
    return prepared_[kernel] = attributes;
  }

  cudaStream_t stream_;
  chaining mode_;
  int processors_ = 0;
  int shared_bytes_ = 0;
  bool chained_ = false;
  std::map<const void*, cudaFuncAttributes> prepared_;
};

struct step {
  batch_view batch;
  launcher* queue = nullptr;
};

/// Returns `pick(T{})` for the 16-bit type `T` that `type` names.
template <class Backend = cuda>
auto for_type(element_type type, auto pick) {
  require(type != element_type::f32, "cuda: this kernel takes bfloat16 or float16, not float32");
  if constexpr (Backend::has_bf16 && Backend::has_f16) {
    return type == element_type::bf16 ? pick(__nv_bfloat16{}) : pick(__half{});
  } else {
    require((type == element_type::bf16) == Backend::has_bf16, "cuda: this build has no kernels for {}",
            name_of(type));
    return pick(std::conditional_t<Backend::has_bf16, __nv_bfloat16, __half>{});
  }
}

}  // namespace stagecraft::cuda_kernels
