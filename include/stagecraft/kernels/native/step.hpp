#pragma once

#include "stagecraft/core/eigen.hpp"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <unsupported/Eigen/CXX11/ThreadPool>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/core/weight.hpp"
#include "stagecraft/dispatch/backend.hpp"

namespace stagecraft::native_kernels {

using matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using vector_view = Eigen::Map<Eigen::VectorXf>;
using const_vector_view = Eigen::Map<const Eigen::VectorXf>;

inline vector_view row_of(const tensor& values, int row) { return {values.row<float>(row), values.width}; }
inline const_vector_view vector_at(const void* data, int size) {
  return {static_cast<const float*>(data), size};
}
inline Eigen::Map<matrix> matrix_of(const weight_view& weight) {
  return {static_cast<float*>(weight.data), weight.rows, weight.columns};
}

struct step {
  batch_view batch;
  Eigen::ThreadPool* helpers = nullptr;  ///< Threads besides the caller's; may be null.

  /// Calls `work(i)`, which must not throw, for each `i` below `count`.
  void parallel_for(int count, const std::function<void(int)>& work) const {
    const int threads = std::max(1, std::min(count, helpers == nullptr ? 1 : helpers->NumThreads() + 1));
    const auto share = [&](std::int64_t thread) {
      for (auto i = count * thread / threads; i < count * (thread + 1) / threads; ++i)
        work(static_cast<int>(i));
    };
    Eigen::Barrier finished(threads - 1);
    for (int thread = 1; thread < threads; ++thread) {
      helpers->Schedule([&, thread] {
        share(thread);
        finished.Notify();
      });
    }
    share(0);
    finished.Wait();
  }
};

}  // namespace stagecraft::native_kernels
