#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/host_batch.hpp"
#include "stagecraft/engine/host_block.hpp"
#include "stagecraft/engine/host_link.hpp"
#include "stagecraft/engine/step_parts.hpp"
#include "stagecraft/engine/tracer.hpp"
#include "stagecraft/kernels/cpu/runtime.hpp"

namespace stagecraft {

/// Runs a model's plans on the host, for `native` or `cpu`. A step is done by the time `submit` returns.
template <class Runtime>
class host_model final : public model {
 public:
  host_model(const model_definition& definition, const tensor_source& source, const load_options& options)
      : lowered_(lower(definition, source, options)),
        runtime_(info().type, thread_count(options), options.instructions),
        parts_(lowered_, options.ranges),
        batch_(info(), lowered_.arenas()),
        results_(info().limits.outputs),
        top_(results_.size() * most_top_logprobs) {
    const model_weights stored(source, definition.names);
    stored.check_all(lowered_.memory());
    stored.check_all(lowered_.twin_memory());
    memory_ = detail::allocate_host_block(info().memory, options.memory);
    twins_ = {lowered_, options.memory};
    lowered_.place(memory_.get(), twins_.get());
    twins_.load(lowered_, stored, options);
    detail::load_host_block(
        lowered_.memory(), stored, options,
        [this](const weight_piece& piece, const std::byte* bytes) { runtime_.store(piece, bytes); },
        code_store());
  }

  static lowered_model lower(const model_definition& definition, const tensor_source& source,
                             const load_options& options) {
    const auto other_bytes = [vocabulary = definition.vocab_size, threads = thread_count(options),
                              parts = options.share.step_parts()](const batch_limits& limits,
                                                                  std::size_t weight_bytes,
                                                                  std::size_t /*launches*/) {
      return (parts * batch_packer::most_bytes(limits, vocabulary)) +
             (weight_loader::piece_bytes * weight_loader::threads_for(weight_bytes, threads)) +
             Runtime::scratch_bytes(threads);
    };
    return {definition, describe(definition, source, options), source, options, available_host_bytes(),
            other_bytes};
  }

  [[nodiscard]] const model_info& info() const override { return lowered_.info(); }

  void submit(std::span<const chunk> chunks) override {
    require(!pending_, "step: the queue is full; wait for a step first");
    shape_ = batch_.measure(chunks, info());
    parts_.take(chunks, shape_);
    pack();
    parts_.run([this](const batch_part& part) { return step_of(part); });
    pending_ = true;
  }

  std::vector<output_result> wait() override {
    require(std::exchange(pending_, false), "step: none is queued");
    return {results_.begin(), results_.begin() + shape_.outputs};
  }

  [[nodiscard]] const token_logprob* top(int output) const override {
    return &top_.at(static_cast<std::size_t>(output) * most_top_logprobs);
  }

  std::vector<float> logits(int first, int count) override {
    require_outputs(first, count, shape_);
    return parts_.logits(first, count, link_);
  }

  void copy_page(int from, int to) override {
    require_page(from, info());
    require_page(to, info());
    detail::copy_host_page(lowered_.cache(), lowered_.pools(), from, to);
    twins_.copy_page(lowered_, from, to);
  }

  std::vector<tapped_key> trace(const chunk& part, std::span<const tap> taps) override {
    require(!pending_, "trace: a step is queued");
    shape_ = {};
    return trace_chunk(lowered_, part, taps, [&](const chunk& piece) {
      parts_.take_whole({&piece, 1}, batch_.measure({&piece, 1}, info()));
      pack();
      return step_of(parts_.all().front());
    });
  }

 private:
  /// Empty for a back end that keeps no codes.
  detail::band_store code_store() {
    if constexpr (requires(weight_band band, coded_rows codes) { runtime_.store(band, codes); }) {
      return [this](const weight_band& band, const coded_rows& codes) { runtime_.store(band, codes); };
    } else {
      return {};
    }
  }

  void pack() { batch_.begin(parts_.all(), info(), lowered_.history(), results_.data(), top_.data()); }

  running_step step_of(const batch_part& part) {
    const batch_view& batch = batch_.view(part.index);
    step_.emplace(runtime_.begin(batch));
    return {{&batch, &*step_, &link_}, {&batch, nullptr, &link_}, part.cached_tokens};
  }

  static target describe(const model_definition& definition, const tensor_source& source,
                         const load_options& options) {
    const target any = Runtime::describe(element_type::f32, options.fuse);
    return Runtime::describe(options.type ? *options.type : stored_type(definition, source, any, options),
                             options.fuse);
  }

  lowered_model lowered_;
  Runtime runtime_;
  step_parts parts_;
  buffer memory_;
  detail::twin_block twins_;
  host_link link_;
  host_batch batch_;
  std::optional<decltype(runtime_.begin({}))> step_;
  std::vector<output_result> results_;
  std::vector<token_logprob> top_;
  batch_shape shape_;
  bool pending_ = false;
};

template <class Backend>
concept host_backend = requires { typename Backend::runtime; };

/// Why a back end cannot run here; empty if it can.
std::string find_problem(host_backend auto /*backend*/, const load_options& /*options*/) { return {}; }

template <host_backend Backend>
model_info measure_model(Backend /*backend*/, const model_definition& definition, const tensor_source& source,
                         const load_options& options) {
  return host_model<typename Backend::runtime>::lower(definition, source, options).info();
}

template <host_backend Backend>
std::unique_ptr<model> make_model(Backend /*backend*/, const model_definition& definition,
                                  const tensor_source& source, const load_options& options) {
  return std::make_unique<host_model<typename Backend::runtime>>(definition, source, options);
}

}  // namespace stagecraft
