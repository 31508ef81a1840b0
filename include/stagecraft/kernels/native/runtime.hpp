#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "stagecraft/dispatch/instruction_set.hpp"
#include "stagecraft/dispatch/target.hpp"
#include "stagecraft/kernels/native/attention.hpp"
#include "stagecraft/kernels/native/experts.hpp"
#include "stagecraft/kernels/native/linear.hpp"
#include "stagecraft/kernels/native/map.hpp"
#include "stagecraft/kernels/native/rows.hpp"
#include "stagecraft/kernels/native/sample.hpp"
#include "stagecraft/kernels/native/store_weights.hpp"

/// The whole `native` back end. A file includes this to name it in `load`; the others are spared Eigen.
namespace stagecraft::native_kernels {

/// What a model on `native` needs beside its plans.
class runtime {
 public:
  /// It always widens to fp32, and fuses nothing. It rounds as a cache in FP8 would, and saves no memory by
  /// it.
  static target describe(element_type /*type*/, bool /*fuse*/) { return {.has_fp8_cache = true}; }

  static std::size_t scratch_bytes(int /*threads*/) { return 0; }

  runtime(element_type /*type*/, int threads, std::optional<instruction_set> /*set*/)
      : helpers_(threads > 1 ? std::make_unique<Eigen::ThreadPool>(threads - 1) : nullptr) {}

  static void store(const weight_piece& piece, const std::byte* bytes) { store_piece(piece, bytes); }

  step begin(const batch_view& batch) { return {batch, helpers_.get()}; }

 private:
  std::unique_ptr<Eigen::ThreadPool> helpers_;
};

}  // namespace stagecraft::native_kernels
