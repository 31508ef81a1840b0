#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/engine/lowered_model.hpp"
#include "stagecraft/engine/packed_batch.hpp"
#include "stagecraft/engine/tracer.hpp"
#include "stagecraft/kernels/cpu/runtime.hpp"

namespace stagecraft {

/// Runs a model's plans on the host, for `native` or `cpu`. A step is done by the time `submit` returns.
template <class Backend>
class host_model final : public model {
 public:
  host_model(const model_definition<Backend>& definition, const tensor_source& source,
             const load_options& options)
      : lowered_(lower(definition, source, options)),
        runtime_(info().type, thread_count(options), options.instructions),
        ranges_(options.ranges),
        block_(batch_packer::most_bytes(info().limits, info().vocab_size)),
        sampled_(info().limits.outputs),
        results_(info().limits.outputs),
        top_(results_.size() * most_top_logprobs) {
    const weight_loader loader(source, definition.names);
    lowered_.check(loader);
    const memory_need& need = info().memory;
    memory_ = options.memory.allocate ? allocate(options.memory, need.block_bytes())
                                      : map_zeros(need.block_bytes(), need.weight_bytes + need.arena_bytes);
    if (options.memory.allocate) std::memset(memory_.get(), 0, need.weight_bytes);
    lowered_.place(memory_.get());
    lowered_.memory().store_constants([](void* address, const std::vector<float>& table) {
      std::ranges::copy(table, static_cast<float*>(address));
    });
    loader.load(
        lowered_.memory().weights_to_load(), thread_count(options), options.events,
        [this] { return sink{runtime_}; }, cached_piece_bytes);
  }

  static lowered_model<Backend> lower(const model_definition<Backend>& definition,
                                      const tensor_source& source, const load_options& options) {
    const auto other_bytes = [vocabulary = definition.vocab_size, threads = thread_count(options)](
                                 const batch_limits& limits, std::size_t weight_bytes,
                                 std::size_t /*launches*/) {
      return batch_packer::most_bytes(limits, vocabulary) +
             (weight_loader::piece_bytes * weight_loader::threads_for(weight_bytes, threads)) +
             runtime::scratch_bytes(threads);
    };
    return {definition, describe(definition, source, options), options, available_host_bytes(), other_bytes};
  }

  [[nodiscard]] const model_info& info() const override { return lowered_.info(); }

  void submit(std::span<const chunk> chunks) override {
    require(!pending_, "step: the queue is full; wait for a step first");
    const auto step = begin(chunks);
    lowered_.plan_for(shape_).run(step, ranges_);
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
    const tensor& all = lowered_.plan_for(shape_).logits;
    return {all.row<float>(first), all.row<float>(first + count)};
  }

  void copy_page(int from, int to) override {
    require_page(from, info());
    require_page(to, info());
    for (const page_run& pool : lowered_.pools())
      std::memmove(lowered_.cache() + pool.start_of(to), lowered_.cache() + pool.start_of(from),
                   pool.page_bytes);
  }

  std::vector<tapped_key> trace(const chunk& part, std::span<const tap> taps) override {
    require(!pending_, "trace: a step is queued");
    std::vector<tapped_key> keys = trace_chunk<Backend>(
        lowered_, part, taps, [&](const chunk& piece) { return begin({&piece, 1}); },
        [](void* target, const void* source, std::size_t bytes) { std::memcpy(target, source, bytes); });
    shape_ = {};
    return keys;
  }

 private:
  using runtime = typename Backend::runtime;

  typename Backend::step begin(std::span<const chunk> chunks) {
    shape_ = packer_.measure(chunks, info());
    packer_.pack(chunks, shape_, info(), block_.data(), block_.data());
    batch_view batch = batch_packer::view(shape_, block_.data());
    batch.history = lowered_.history();
    batch.page_tokens = info().limits.page_tokens;
    batch.sampled = sampled_.data();
    batch.results = results_.data();
    batch.top = top_.data();
    const int* cells = batch_packer::cells(shape_, block_.data());
    for (int token = 0; token < batch.tokens; ++token) lowered_.history()[cells[token]] = batch.id(token);
    return runtime_.begin(batch);
  }

  /// Small enough to be packed from the cache that it was read into.
  static constexpr std::size_t cached_piece_bytes = std::size_t{512} << 10U;

  struct sink {
    const runtime& target;
    std::unique_ptr<std::byte[]> bytes =
        std::make_unique_for_overwrite<std::byte[]>(weight_loader::piece_bytes);

    [[nodiscard]] std::byte* buffer() const { return bytes.get(); }
    void store(const weight_piece& piece) const { target.store(piece, bytes.get()); }
  };

  static target describe(const model_definition<Backend>& definition, const tensor_source& source,
                         const load_options& options) {
    const target any = runtime::describe(element_type::f32, options.fuse);
    return runtime::describe(options.type ? *options.type : stored_type(definition, source, any, options),
                             options.fuse);
  }

  lowered_model<Backend> lowered_;
  runtime runtime_;
  profiler* ranges_;
  buffer memory_;
  batch_packer packer_;
  std::vector<std::byte> block_;
  std::vector<token_id> sampled_;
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
model_info measure_model(const model_definition<Backend>& definition, const tensor_source& source,
                         const load_options& options) {
  return host_model<Backend>::lower(definition, source, options).info();
}

template <host_backend Backend>
std::unique_ptr<model> make_model(const model_definition<Backend>& definition, const tensor_source& source,
                                  const load_options& options) {
  return std::make_unique<host_model<Backend>>(definition, source, options);
}

}  // namespace stagecraft
