#pragma once

#include <algorithm>
#include <cstddef>

#include "stagecraft/core/batch.hpp"
#include "stagecraft/dispatch/backend.hpp"
#include "stagecraft/dispatch/instruction_set.hpp"
#include "stagecraft/kernels/cpu/angles.hpp"
#include "stagecraft/kernels/cpu/routines.hpp"
#include "stagecraft/kernels/cpu/scratch.hpp"
#include "stagecraft/kernels/cpu/thread_pool.hpp"

namespace stagecraft::cpu_kernels {

/// What a model's steps share.
struct workplace {
  static constexpr std::size_t thread_bytes = std::size_t{2} << 20U;  ///< A slab of input, and a task's sums.

  static std::size_t bytes(int threads) { return thread_bytes * (threads + 2); }

  explicit workplace(int threads) : pool(threads), for_threads(thread_bytes * threads) {}

  thread_pool pool;
  int cache_bytes = second_level_cache_bytes();
  scratch for_threads;
  scratch for_kernel{thread_bytes};  ///< Shared by the threads of one kernel.
  angle_table angles{thread_bytes};
};

struct step {
  batch_view batch;
  const routines& math;
  workplace& shared;

  [[nodiscard]] int threads() const { return shared.pool.threads(); }

  /// Does `count` tasks. Each thread that gets any calls `make_worker(carver&)`, which should only cut its
  /// arrays, and then `worker(task)` for each.
  template <class MakeWorker>
  void parallel(int count, const MakeWorker& make_worker) const {
    carver measure;
    static_cast<void>(make_worker(measure));
    // Prefetchers run on to the end of a page, so threads keep to pages of their own.
    const std::size_t bytes = round_up<std::size_t>(measure.used(), 4096) + 4096;
    std::byte* const memory = shared.for_threads.reserve(bytes * threads());
    shared.pool.run(count, [&](thread_pool::tasks& mine) {
      carver own(memory + (bytes * mine.thread()));
      auto worker = make_worker(own);
      math.enter();
      while (const auto task = mine.next()) worker(*task);
      math.leave();
    });
  }

  /// As `parallel`, with a call of the worker for each of `rows` rows of `width` elements.
  template <class MakeWorker>
  void parallel_rows(int rows, int width, const MakeWorker& make_worker) const {
    constexpr int task_elements = 4096;  // About a microsecond, the cost of handing it over.
    const int together = std::max(ceil_div(task_elements, width), rows / (4 * threads()));
    parallel(ceil_div(rows, together), [&](carver& memory) {
      return [&, worker = make_worker(memory)](int task) mutable {
        for (int row = task * together; row < std::min(rows, (task + 1) * together); ++row) worker(row);
      };
    });
  }
};

}  // namespace stagecraft::cpu_kernels
