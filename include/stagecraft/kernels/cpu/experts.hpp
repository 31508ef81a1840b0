#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <new>
#include <numbers>
#include <optional>

#include "stagecraft/kernels/common/expert_calls.hpp"
#include "stagecraft/kernels/cpu/linear.hpp"

namespace stagecraft {
namespace cpu_kernels {

inline void route_rows(const route_call& call, const step& on) {
  on.parallel_rows(on.batch.rows_of(call.input), call.input.width, [&](carver& /*memory*/) {
    return [&](int row) {
      const route_row routes(call.output, row);
      const float* logits = call.input.row<float>(row);
      routes.choose(logits, call.input.width);
      const float largest = routes.shares[0];
      const float total = on.math.mass(call.renormalise ? routes.shares : logits,
                                       call.renormalise ? routes.count : call.input.width, -INFINITY, largest,
                                       std::numbers::log2e_v<float>);
      for (int i = 0; i < routes.count; ++i) routes.shares[i] = std::exp(routes.shares[i] - largest) / total;
    };
  });
}

/// Sorts a step's rows by expert, so that each expert is one linear over neighbouring rows and its weights
/// are read once. The tasks of all these linears are shared among the threads together.
class grouped_experts {
 public:
  grouped_experts(const experts_call& call, const step& on, carver& memory)
      : call_(call),
        on_(on),
        rows_(on.batch.rows_of(call.input)),
        chosen_(call.routes.width / 2),
        sorted_{call.results.data, call.input.width, call.input.type},
        activated_{call.activated.data, call.width, call.input.type},
        starts_(memory.take<int>(call.experts + 1)),
        places_(memory.take<int>(static_cast<std::size_t>(rows_) * chosen_)),
        groups_(memory.take<group>(call.experts)) {}

  void run() const {
    call_.check_routes(rows_);
    sort();
    gather();
    multiply(sorted_, call_.gate_up, activated_);
    multiply(activated_, call_.down, sorted_);
    combine();
  }

 private:
  /// One expert's linear. `finish` points into `call`, so it cannot move.
  struct group {
    linear_call<> call;
    row_epilogue finish;
    linear_cuts cuts;
    int first_task;

    group(const linear_call<>& product, const step& on, int rows, int threads, int task)
        : call(product), finish(call.tail, call.output), cuts(call, on, rows, threads), first_task(task) {}
    group(const group&) = delete;
    group& operator=(const group&) = delete;

    [[nodiscard]] int end_task() const { return first_task + (cuts.blocks() * cuts.block_tasks()); }
  };

  [[nodiscard]] int& place(int row, int choice) const { return places_[(row * chosen_) + choice]; }

  void sort() const {
    std::fill_n(starts_, call_.experts + 1, 0);
    for (int row = 0; row < rows_; ++row) {
      for (int i = 0; i < chosen_; ++i) {
        place(row, i) = call_.held_expert(row, i);
        if (place(row, i) >= 0) ++starts_[place(row, i)];
      }
    }
    for (int expert = 0; expert < call_.experts; ++expert) starts_[expert + 1] += starts_[expert];
    for (int row = rows_; row-- > 0;) {
      for (int i = 0; i < chosen_; ++i) {
        if (place(row, i) >= 0) place(row, i) = --starts_[place(row, i)];
      }
    }
  }

  void gather() const {
    on_.parallel_rows(rows_, call_.results.width, [&](carver& /*memory*/) {
      return [&](int row) {
        for (int i = 0; i < chosen_; ++i) {
          if (place(row, i) < 0) continue;
          std::memcpy(routines::address(sorted_, place(row, i), 0), routines::address(call_.input, row, 0),
                      size_of(sorted_.type) * sorted_.width);
        }
      };
    });
  }

  [[nodiscard]] linear_call<> product_of(int expert, const tensor& input, const weight_view& all,
                                         const tensor& output) const {
    const bool paired = all.layout == weight_layout::paired_matrix;
    const int first = paired ? 2 * call_.first_gate_row(expert) : call_.first_down_row(expert);
    const auto own_rows = [&](const tensor& values) {
      return tensor{routines::address(values, starts_[expert], 0), values.width, values.type};
    };
    std::byte* const start = all.coding.format != nullptr
                                 ? coded_matrix(all).at(first / panel_rows, 0)
                                 : packed_matrix(all.data, all.columns, on_.math.weights).at(first, 0);
    return {.input = own_rows(input),
            .weight = {start, (paired ? 2 : 1) * output.width, all.columns, all.layout, all.coding},
            .tail = {.paired = paired, .binary = {call_.function}},
            .output = own_rows(output)};
  }

  void multiply(const tensor& input, const weight_view& all, const tensor& output) const {
    group* end = groups_;
    int tasks = 0;
    std::size_t worker_bytes = 0;
    for (int expert = 0; expert < call_.experts; ++expert) {
      const int rows = starts_[expert + 1] - starts_[expert];
      if (rows == 0) continue;
      const int threads = ceil_div(on_.threads() * rows, starts_[call_.experts]);
      const group& next =
          *new (end++) group(product_of(expert, input, all, output), on_, rows, threads, tasks);
      tasks = next.end_task();
      carver measure;
      static_cast<void>(linear_worker(next.call, next.finish, next.cuts, on_.math, measure));
      worker_bytes = std::max(worker_bytes, measure.used());
    }
    on_.parallel(tasks, [&](carver& memory) {
      return [&, own = memory.take<std::byte>(worker_bytes), current = end,
              worker = std::optional<linear_worker>()](int task) mutable {
        if (current == end || task < current->first_task || task >= current->end_task()) {
          current = std::partition_point(groups_, end, [&](const group& g) { return g.end_task() <= task; });
          carver arrays(own);
          worker.emplace(current->call, current->finish, current->cuts, on_.math, arrays);
        }
        (*worker)(task - current->first_task);
      };
    });
  }

  void combine() const {
    const int width = sorted_.width;
    on_.parallel_rows(rows_, call_.results.width, [&](carver& memory) {
      return [&, sums = memory.take(width), values = memory.take(width)](int row) {
        std::fill_n(sums, round_up(width, chunk_columns), 0.0F);
        for (int i = 0; i < chosen_; ++i) {
          if (place(row, i) < 0) continue;
          on_.math.load(sorted_, place(row, i), 0, width, values);
          on_.math.blend(sums, 1, values, route_row(call_.routes, row).shares[i], width);
        }
        on_.math.store(sums, width, call_.output, row, 0);
      };
    });
  }

  const experts_call& call_;
  const step& on_;
  int rows_;
  int chosen_;
  tensor sorted_;  ///< The inputs in the order of their experts, and later the results.
  tensor activated_;
  int* starts_;  ///< Each expert's first sorted row.
  int* places_;  ///< The sorted row of each row's each choice; negative for another rank's.
  group* groups_;
};

inline void apply_experts(const experts_call& call, const step& on) {
  carver measure;
  static_cast<void>(grouped_experts(call, on, measure));
  carver memory(on.shared.for_kernel.reserve(measure.used()));
  grouped_experts(call, on, memory).run();
}

}  // namespace cpu_kernels

inline auto kernel_for(cpu /*backend*/, const route_call& /*call*/) { return &cpu_kernels::route_rows; }
inline auto kernel_for(cpu /*backend*/, const experts_call& /*call*/) { return &cpu_kernels::apply_experts; }

}  // namespace stagecraft
