#pragma once

#include <nvtx3/nvToolsExt.h>
#include <cstdlib>
#include <memory>
#include <string>
#include <string_view>

#include "stagecraft/core/profiler.hpp"

namespace stagecraft {

/// Shows ranges in Nsight. It needs the CUDA Toolkit's headers, but not nvcc.
class nvtx_profiler final : public profiler {
 public:
  void push(const std::string& name) override { nvtxRangePushA(name.c_str()); }
  void pop() noexcept override { nvtxRangePop(); }

  /// Null unless the environment has STAGECRAFT_NVTX=1.
  static std::unique_ptr<profiler> from_environment() {
    const char* value = std::getenv("STAGECRAFT_NVTX");
    if (value == nullptr || std::string_view(value) != "1") return nullptr;
    return std::make_unique<nvtx_profiler>();
  }
};

}  // namespace stagecraft
