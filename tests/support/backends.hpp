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

/// "native"; "cpu"; the GPU in "bfloat16" or "float16"; or an instruction set and a type, as "avx2_float32".
inline load_options options_for(const std::string& backend) {
  if (backend == "native") return {.backend = backend_choice::native};
  load_options options{.backend = backend.starts_with("cpu") ? backend_choice::cpu : backend_choice::cuda};
  for (const element_type type : {element_type::f32, element_type::f16, element_type::bf16}) {
    if (backend.ends_with(name_of(type))) options.type = type;
  }
  for (const instruction_set set : instruction_sets) {
    if (backend.starts_with(name_of(set))) options.instructions = set;
  }
  if (options.instructions) options.backend = backend_choice::cpu;
  return options;
}

/// Why the tests of one of those cannot run; empty if they can.
inline std::string problem_with(const std::string& backend) {
  const load_options options = options_for(backend);
  if (options.instructions && !can_run(*options.instructions))
    return fmt::format("this processor has no {}", name_of(*options.instructions));
  return options.backend == backend_choice::cuda ? gpu_problem() : "";
}

/// AMX has only a bf16 kernel.
inline std::vector<std::string> cpu_backends() {
  std::vector<std::string> all{"amx_bfloat16"};
  for (const std::string set : {"portable", "avx2", "avx512"}) {
    for (const char* type : {"_float32", "_bfloat16", "_float16"}) all.push_back(set + type);
  }
  return all;
}

inline auto every_backend() {
  std::vector<std::string> all = cpu_backends();
  all.insert(all.end(), {"native", "bfloat16", "float16"});
  return testing::ValuesIn(all);
}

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
