#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/lowered_model.hpp"
#include "stagecraft/engine/packed_batch.hpp"
#include "stagecraft/kernels/native/step.hpp"
#include "stagecraft/kernels/native/store_weights.hpp"

namespace stagecraft {

/// Runs a model's plans on the host, in fp32. A step is done by the time `submit` returns.
class native_model final : public model {
 public:
  native_model(const model_definition<native>& definition, const tensor_source& source,
               const load_options& options)
      : lowered_(definition, target{}, options, available_host_bytes()),
        ranges_(options.ranges),
        block_(batch_packer::most_bytes(info().limits)),
        sampled_(info().limits.outputs),
        results_(info().limits.outputs) {
    const weight_loader loader(source, definition.names);
    lowered_.check(loader);
    memory_ = allocate(options.memory.allocate ? options.memory : heap(), info().memory.total());
    std::memset(memory_.get(), 0, info().memory.weight_bytes);
    lowered_.place(memory_.get());
    lowered_.memory().store_constants([](void* address, const std::vector<float>& table) {
      std::ranges::copy(table, static_cast<float*>(address));
    });
    loader.load(lowered_.memory().weights_to_load(), thread_count(options), options.events,
                [] { return sink{}; });
    if (thread_count(options) > 1) helpers_ = std::make_unique<Eigen::ThreadPool>(thread_count(options) - 1);
  }

  [[nodiscard]] const model_info& info() const override { return lowered_.info(); }

  void submit(std::span<const chunk> chunks) override {
    require(!pending_, "step: the queue is full; wait for a step first");
    shape_ = packer_.pack(chunks, info(), block_.data());
    native::step step{batch_packer::view(shape_, block_.data()), helpers_.get()};
    step.batch.sampled = sampled_.data();
    step.batch.results = results_.data();
    lowered_.plan_for(shape_).run(step, ranges_);
    pending_ = true;
  }

  std::vector<output_result> wait() override {
    require(std::exchange(pending_, false), "step: none is queued");
    return {results_.begin(), results_.begin() + shape_.outputs};
  }

  std::vector<float> logits() override {
    if (shape_.outputs == 0) return {};
    const tensor& all = lowered_.plan_for(shape_).logits;
    return {all.row<float>(0), all.row<float>(shape_.outputs)};
  }

 private:
  struct sink {
    std::vector<std::byte> bytes = std::vector<std::byte>(weight_loader::piece_bytes);

    std::byte* buffer() { return bytes.data(); }
    void store(const weight_piece& piece) const { native_kernels::store_piece(piece, bytes.data()); }
  };

  static allocator heap() {
    return {[](std::size_t bytes) {
              return ::operator new(bytes, std::align_val_t{buffer_alignment}, std::nothrow);
            },
            [](void* memory) { ::operator delete(memory, std::align_val_t{buffer_alignment}); }};
  }

  lowered_model<native> lowered_;
  profiler* ranges_;
  buffer memory_;
  std::unique_ptr<Eigen::ThreadPool> helpers_;
  batch_packer packer_;
  std::vector<std::byte> block_;
  std::vector<token_id> sampled_;
  std::vector<output_result> results_;
  batch_shape shape_;
  bool pending_ = false;
};

/// Why a back end cannot run here; empty if it can.
inline std::string find_problem(native /*backend*/, const load_options& /*options*/) { return {}; }

inline std::unique_ptr<model> make_model(const model_definition<native>& definition,
                                         const tensor_source& source, const load_options& options) {
  return std::make_unique<native_model>(definition, source, options);
}

}  // namespace stagecraft
