#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/core/error.hpp"
#include "stagecraft/graph/executor.hpp"

namespace stagecraft {

/// Runs a list one stage at a time, with the inputs and result of `run`. The list must outlive it.
template <class List, class Input = values<>>
class stepping_executor {
  static_assert(detail::can_run<List>());
  using record = detail::activation_record<List, Input>;

 public:
  explicit stepping_executor(const List& list, Input input = Input{}, run_options options = {})
      : record_(std::move(input), std::move(options)) {
    splitter visitor{stages_};
    detail::walk<0>(list, visitor);
    if (!visitor.has_operation) {  // What follows the last yield only moves values.
      epilogue_ = std::move(stages_.back());
      stages_.pop_back();
    }
  }
  explicit stepping_executor(const List&& list, Input input = Input{}, run_options options = {}) = delete;

  [[nodiscard]] int stage_count() const { return static_cast<int>(stages_.size()); }
  [[nodiscard]] bool done() const { return next_ == stages_.size(); }

  /// Runs the next stage. Throws past the end, and after a stage has thrown.
  void step() {
    if (spent_) throw error("step: an earlier stage failed, or the result was taken");
    if (done()) throw error("step: all " + std::to_string(stages_.size()) + " stages have run");
    const profile_range range(record_.options().ranges, record_.options().name, std::to_string(next_));
    spent_ = true;
    perform(stages_[next_]);
    spent_ = false;
    ++next_;
  }

  /// Moves the result out. Throws if a stage is left.
  auto result() {
    if (!done()) {
      throw error("result: only " + std::to_string(next_) + " of " + std::to_string(stages_.size()) +
                  " stages have run");
    }
    if (std::exchange(spent_, true)) throw error("result: it was already taken");
    perform(epilogue_);
    return record_.result();
  }

 private:
  struct action {
    void (*function)(record&, const void*);
    const void* op;
  };
  using stage = std::vector<action>;

  struct splitter {
    std::vector<stage>& stages;
    bool has_operation = false;

    template <int Entry, std::size_t Item, class Items>
    void operation(const Items& list) {
      using op_type = detail::type_at<Entry, detail::entries<List>>;
      const auto function = [](record& run, const void* op) {
        run.template operation<Entry>(*static_cast<const op_type*>(op));
      };
      stages.back().push_back({function, &boost::hana::at_c<Item>(list.items)});
      has_operation = true;
    }
    template <int Entry>
    void junction() {
      stages.back().push_back({[](record& run, const void*) { run.template junction<Entry>(); }, nullptr});
    }
    void yield() {
      if (std::exchange(has_operation, false)) stages.emplace_back();
    }
  };

  void perform(const stage& actions) {
    for (const action& next : actions) next.function(record_, next.op);
  }

  record record_;
  std::vector<stage> stages_ = std::vector<stage>(1);
  stage epilogue_;
  std::size_t next_ = 0;
  bool spent_ = false;
};

/// Steps two executors to their ends on this thread: `offset` stages of `a`, then one of each in turn, then
/// the last `offset` of `b`. A transfer started before a yield in one thus overlaps the other's work.
template <class A, class B>
void interleave(A& a, B& b, int offset) {
  const int stages = a.stage_count();
  if (stages != b.stage_count()) {
    throw error("interleave: the lists have " + std::to_string(stages) + " and " +
                std::to_string(b.stage_count()) + " stages");
  }
  if (offset < 0 || offset > stages) {
    throw error("interleave: the offset is " + std::to_string(offset) + "; it must be from 0 to " +
                std::to_string(stages));
  }
  for (int turn = 0; turn < stages + offset; ++turn) {
    if (turn < stages) a.step();
    if (turn >= offset) b.step();
  }
}

/// Runs two lists interleaved, on separate states and under the names `a` and `b`. Returns both results.
template <class ListA, class InputA, class ListB, class InputB>
auto run_overlapped(const ListA& list_a, InputA input_a, const ListB& list_b, InputB input_b, int offset,
                    const run_options& options = {}) {
  stepping_executor a(list_a, std::move(input_a), {"a", options.prefix, options.ranges});
  stepping_executor b(list_b, std::move(input_b), {"b", options.prefix, options.ranges});
  interleave(a, b, offset);
  return std::pair(a.result(), b.result());
}

}  // namespace stagecraft
