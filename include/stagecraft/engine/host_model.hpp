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
#include "stagecraft/engine/overlap.hpp"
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
        ranges_(options.ranges),
        overlaps_(options.share.overlaps && (ranges_ == nullptr || !ranges_->measures())),
        batch_(info()),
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
    const auto other_bytes = [vocabulary = definition.vocab_size, threads = thread_count(options)](
                                 const batch_limits& limits, std::size_t weight_bytes,
                                 std::size_t /*launches*/) {
      return batch_packer::most_bytes(limits, vocabulary) +
             (weight_loader::piece_bytes * weight_loader::threads_for(weight_bytes, threads)) +
             Runtime::scratch_bytes(threads);
    };
    return {definition, describe(definition, source, options), source, options, available_host_bytes(),
            other_bytes};
  }

  [[nodiscard]] const model_info& info() const override { return lowered_.info(); }

  void submit(std::span<const chunk> chunks) override {
    require(!pending_, "step: the queue is full; wait for a step first");
    const running_step step = begin(chunks);
    is_halved_ = overlaps_ && halves_.cut(batch_.view());
    if (is_halved_) {
      halves_.run(lowered_, ranges_, [this](const batch_view& half) { return step_on(half); });
    } else {
      lowered_.plan_for(shape_).run(step, ranges_);
    }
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
    if (is_halved_) return halves_.logits(lowered_, first, count);
    const tensor& all = lowered_.plan_for(shape_).logits;
    return {all.row<float>(first), all.row<float>(first + count)};
  }

  void copy_page(int from, int to) override {
    require_page(from, info());
    require_page(to, info());
    detail::copy_host_page(lowered_.cache(), lowered_.pools(), from, to);
    twins_.copy_page(lowered_, from, to);
  }

  std::vector<tapped_key> trace(const chunk& part, std::span<const tap> taps) override {
    require(!pending_, "trace: a step is queued");
    std::vector<tapped_key> keys =
        trace_chunk(lowered_, part, taps, [&](const chunk& piece) { return begin({&piece, 1}); });
    shape_ = {};
    return keys;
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

  running_step begin(std::span<const chunk> chunks) {
    const batch_view& batch = batch_.begin(chunks, info(), lowered_.history(), results_.data(), top_.data());
    shape_ = batch;
    return step_on(batch, cached_tokens(chunks));
  }

  running_step step_on(const batch_view& batch, std::size_t cached = 0) {
    step_.emplace(runtime_.begin(batch));
    return {{&batch, &*step_, &link_}, {&batch, nullptr, &link_}, cached};
  }

  static target describe(const model_definition& definition, const tensor_source& source,
                         const load_options& options) {
    const target any = Runtime::describe(element_type::f32, options.fuse);
    return Runtime::describe(options.type ? *options.type : stored_type(definition, source, any, options),
                             options.fuse);
  }

  lowered_model lowered_;
  Runtime runtime_;
  profiler* ranges_;
  bool overlaps_;
  buffer memory_;
  detail::twin_block twins_;
  host_link link_;
  host_batch batch_;
  overlapped_halves halves_;
  std::optional<decltype(runtime_.begin({}))> step_;
  std::vector<output_result> results_;
  std::vector<token_logprob> top_;
  batch_shape shape_;
  bool is_halved_ = false;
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
