#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "stagecraft/api/load.hpp"
#include "support/files.hpp"
#include "support/safetensors.hpp"

namespace stagecraft::test {

/// Why the GPU tests cannot run; empty if they can.
inline std::string gpu_problem() {
  const auto gpu = entry_for<llama, cuda>();
  return gpu.problem != nullptr ? gpu.problem({}) : "this build has no cuda back end";
}

/// "native", or the GPU in "bfloat16" or "float16".
inline load_options options_for(const std::string& backend) {
  if (backend == "native") return {.backend = backend_choice::native};
  return {.backend = backend_choice::cuda,
          .type = backend == "bfloat16" ? element_type::bf16 : element_type::f16};
}

inline auto every_backend() { return testing::Values("native", "bfloat16", "float16"); }

/// A fixture's values from transformers.
inline std::vector<float> expected_floats(const std::string& family, const std::string& name) {
  return read_floats(safetensors_checkpoint::from_file(fixture_folder(family) / "expected.safetensors"),
                     name);
}

inline std::vector<int> expected_ints(const std::string& family, const std::string& name) {
  std::vector<int> ints;
  for (const float value : expected_floats(family, name)) ints.push_back(static_cast<int>(value));
  return ints;
}

inline double rms_difference(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += std::pow(a[i] - b[i], 2);
  return std::sqrt(sum / static_cast<double>(a.size()));
}

}  // namespace stagecraft::test
