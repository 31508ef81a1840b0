#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "stagecraft/dispatch/nvtx_profiler.cuh"
#include "stagecraft/engine/cuda_link.cuh"
#include "stagecraft/engine/host_batch.hpp"
#include "stagecraft/engine/host_block.hpp"
#include "stagecraft/engine/second_stream.cuh"
#include "stagecraft/engine/step_graphs.cuh"
#include "stagecraft/engine/step_parts.hpp"
#include "stagecraft/engine/tracer.hpp"
#include "stagecraft/kernels/cuda/code_band.cuh"
#include "stagecraft/kernels/cuda/transfer.cuh"

namespace stagecraft {

/// Runs a model's plans on one stream of one GPU. Two steps can be queued, so the host prepares the next
/// while the GPU works; a step of decoding sequences, or of a few with guesses, is one graph launch. A model
/// with twins on the host does neither. It is a template so that only a file that uses it compiles its
/// kernels.
template <class Backend>
class cuda_model final : public model {
 public:
  /// The device must be current.
  cuda_model(const model_definition& definition, const tensor_source& source, const load_options& options)
      : device_(options.device),
        own_stream_(cuda_kernels::make_stream()),
        stream_(options.stream != nullptr ? static_cast<cudaStream_t>(options.stream) : own_stream_.get()),
        direct_(stream_, cuda_kernels::chaining::on),
        capturing_(own_stream_.get(), cuda_kernels::chaining::on),
        nvtx_(nvtx_profiler::from_environment()),
        ranges_(options.ranges != nullptr ? options.ranges : nvtx_.get()),
        lowered_(lower(definition, source, with_second_stream(options))),
        parts_(lowered_, ranges_),
        eager_(options.eager || ranges_ != nullptr || lowered_.has_twins()),
        info_(lowered_.info()),
        part_bytes_(batch_bytes(info_.limits, info_.vocab_size)) {
    info_.queue_depth = lowered_.has_twins() ? 1 : depth;
    const model_weights loader(source, definition.names);
    loader.check_all(lowered_.memory());
    loader.check_all(lowered_.twin_memory());
    const allocator memory = stream_ordered(options.memory);
    memory_ = allocate(memory, info_.memory.block_bytes());
    cuda_kernels::check(cudaMemsetAsync(memory_.get(), 0, info_.memory.weight_bytes, stream_),
                        "clearing memory");
    twins_ = {lowered_, {}};
    lowered_.place(memory_.get(), twins_.get());
    twins_.load(lowered_, loader, options);
    if (lowered_.has_twins()) twin_batch_.emplace(info_, lowered_.arenas());

    const std::size_t block_bytes = lowered_.arenas() * part_bytes_;
    const std::size_t result_bytes = sizeof(output_result) * info_.limits.outputs;
    const std::size_t slot_bytes =
        block_bytes +
        round_up(result_bytes + (sizeof(token_logprob) * most_top_logprobs * info_.limits.outputs),
                 buffer_alignment);
    const std::size_t staging_bytes = staging_bytes_for(info_.memory.weight_bytes, thread_count(options));
    // Freeing pinned memory waits for the whole device, so the staging buffers stay until the model goes.
    pinned_ = cuda_kernels::allocate_pinned((depth * slot_bytes) + staging_bytes);
    for (int i = 0; i < depth; ++i) {
      std::byte* start = pinned_.get() + (i * slot_bytes);
      slots_.at(i) = {start, reinterpret_cast<output_result*>(start + block_bytes),
                      reinterpret_cast<token_logprob*>(start + block_bytes + result_bytes),
                      cuda_kernels::make_event()};
    }
    batch_ = allocate(memory, block_bytes);
    sampled_ = allocate(memory, sizeof(token_id) * info_.limits.outputs);
    const std::size_t pool_bytes = sizeof(page_run) * lowered_.pools().size();
    pools_ = allocate(memory, pool_bytes);
    cuda_kernels::check(
        cudaMemcpyAsync(pools_.get(), lowered_.pools().data(), pool_bytes, cudaMemcpyHostToDevice, stream_),
        "copying a table");
    load_weights(loader, pinned_.get() + (depth * slot_bytes), allocate(memory, staging_bytes), staging_bytes,
                 options);
  }

  /// Sizes a model for the current device.
  static lowered_model lower(const model_definition& definition, const tensor_source& source,
                             const load_options& options) {
    const auto other_bytes = [vocabulary = definition.vocab_size, threads = thread_count(options),
                              eager = options.eager, parts = options.share.step_parts()](
                                 const batch_limits& limits, std::size_t weight_bytes, std::size_t launches) {
      // The driver's pool grows in steps of this size.
      constexpr std::size_t pool_step = std::size_t{32} << 20U;
      return pool_step + (parts * batch_bytes(limits, vocabulary)) +
             staging_bytes_for(weight_bytes, threads) +
             (eager ? 0 : step_graphs::most_bytes(parts * launches));
    };
    return {definition, describe(definition, source, options), source, options, free_bytes(options),
            other_bytes};
  }

  ~cuda_model() override { while_dying_.emplace(device_); }

  [[nodiscard]] const model_info& info() const override { return info_; }

  void submit(std::span<const chunk> chunks) override {
    require(queued_ < info_.queue_depth, "step: the queue is full; wait for a step first");
    require(!is_held(), "step: the one before has not got its masks");
    const cuda_kernels::device_scope scope(device_);
    const int index = (oldest_ + queued_) % depth;
    slot& current = slots_.at(index);
    batch_shape shape = packer_.measure(chunks, info_);
    current.outputs = shape.outputs;
    const regime kind = regime::of(shape, lowered_.memory().device());
    const bool replays =
        !eager_ && (kind.one_token_each || (kind.few_tokens && std::ranges::any_of(chunks, &chunk::guesses)));
    if (replays) shape = step_graphs::shape_for(shape, info_.limits, info_.max_context);
    parts_.take(chunks, shape);
    pack(current);
    const auto enqueue = [&](cuda_kernels::launcher& queue) {
      fetch(current, queue);
      parts_.run([&](const batch_part& part) { return step_of(part, current, queue); },
                 shape.late_masks == 0);
    };
    if (cudaGraphExec_t graph =
            replays ? graphs_.find(parts_.all(), index, capturing_.stream(), [&] { enqueue(capturing_); })
                    : nullptr) {
      cuda_kernels::check(cudaGraphLaunch(graph, stream_), "launching a step");
    } else {
      enqueue(direct_);
    }
    newest_ = shape;
    if (!is_held()) cuda_kernels::check(cudaEventRecord(current.finished.get(), stream_), "launching a step");
    ++queued_;
  }

  /// The masks cross the bus on a stream of their own, while the step's layers run.
  void draw(std::span<const std::uint32_t* const> masks) override {
    require(queued_ == 1, "draw: {} steps are queued; it takes one", queued_);
    const cuda_kernels::device_scope scope(device_);
    const slot& held = slots_.at(oldest_);
    require_masks(masks.size(), newest_);
    for (const batch_part& part : parts_.all()) {
      if (part.shape.late_masks == 0) continue;
      const std::span<const std::byte> packed = batch_packer::pack_masks(
          masks.first(part.shape.late_masks), part.shape, info_, block_of(part, held.block));
      masks = masks.subspan(part.shape.late_masks);
      cuda_kernels::check(
          cudaMemcpyAsync(static_cast<std::byte*>(batch_.get()) + (packed.data() - held.block), packed.data(),
                          packed.size(), cudaMemcpyHostToDevice, mask_stream_.get()),
          "copying masks");
    }
    cuda_kernels::check(cudaEventRecord(held.finished.get(), mask_stream_.get()), "copying masks");
    cuda_kernels::check(cudaStreamWaitEvent(stream_, held.finished.get()), "copying masks");
    parts_.draw([&](const batch_part& part) { return step_of(part, held, direct_); });
    cuda_kernels::check(cudaEventRecord(held.finished.get(), stream_), "launching a step");
    newest_.late_masks = 0;
  }

  std::vector<output_result> wait() override {
    require(queued_ > 0, "step: none is queued");
    require(queued_ > 1 || !is_held(), "step: it has not got its masks");
    const slot& oldest = slots_.at(std::exchange(oldest_, (oldest_ + 1) % depth));
    --queued_;
    cuda_kernels::check(cudaEventSynchronize(oldest.finished.get()), "running a step");
    if (twin_batch_) share_sampled(oldest);
    return {oldest.results, oldest.results + oldest.outputs};
  }

  [[nodiscard]] const token_logprob* top(int output) const override {
    return slots_.at((oldest_ + depth - 1) % depth).top + (std::ptrdiff_t{output} * most_top_logprobs);
  }

  std::vector<float> logits(int first, int count) override {
    require_outputs(first, count, newest_);
    const cuda_kernels::device_scope scope(device_);
    return parts_.logits(first, count, link_);
  }

  void copy_page(int from, int to) override {
    require_page(from, info_);
    require_page(to, info_);
    const cuda_kernels::device_scope scope(device_);
    direct_.break_chain();
    direct_.launch(cuda_kernels::copy_page_kernel<1024>, {dim3(lowered_.pools().size()), 1024},
                   static_cast<const page_run*>(pools_.get()), lowered_.cache(), from, to);
    twins_.copy_page(lowered_, from, to);
  }

  std::vector<tapped_key> trace(const chunk& part, std::span<const tap> taps) override {
    require(queued_ == 0, "trace: a step is queued");
    const cuda_kernels::device_scope scope(device_);
    newest_ = {};
    return trace_chunk(lowered_, part, taps, [&](const chunk& piece) {
      parts_.take_whole({&piece, 1}, packer_.measure({&piece, 1}, info_));
      pack(slots_[0]);
      fetch(slots_[0], direct_);
      return step_of(parts_.all().front(), slots_[0], direct_);
    });
  }

 private:
  static constexpr int depth = 2;
  static constexpr int fetch_threads = 64;

  /// The pinned memory of one queued step.
  struct slot {
    std::byte* block = nullptr;
    output_result* results = nullptr;
    token_logprob* top = nullptr;
    cuda_kernels::owned_event finished;
    int outputs = 0;
  };

  /// One loading thread's way to the device.
  struct sink {
    std::byte* host;
    std::byte* device;
    element_type type;
    cudaStream_t stream;
    cuda_kernels::device_scope scope;
    cuda_kernels::owned_event copied = cuda_kernels::make_event();

    std::byte* buffer() {
      cuda_kernels::check(cudaEventSynchronize(copied.get()), "copying a weight");
      return host;
    }
    void store(const weight_piece& piece) {
      send(size_of(piece.type) * piece.lines * piece.line_length);
      cuda_kernels::pack_piece(piece, device, type, stream);
    }
    void store(const weight_band& band) {
      send(band.bytes());
      cuda_kernels::code_band<Backend>(band, device, type, stream);
    }
    void send(std::size_t bytes) const {
      cuda_kernels::check(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream),
                          "copying a weight");
      cuda_kernels::check(cudaEventRecord(copied.get(), stream), "copying a weight");
    }
  };

  static target describe(const model_definition& definition, const tensor_source& source,
                         const load_options& options) {
    target device = gpu_layout::describe(options.type.value_or(element_type::bf16),
                                         cuda_kernels::launcher(nullptr).shared_bytes());
    device.fuse = options.fuse;
    if (!options.type) device.type = gpu_layout::type_for(stored_type(definition, source, device, options));
    return device;
  }

  static load_options with_second_stream(load_options options) {
    model_share& share = options.share;
    if (share.overlaps && share.peers) share.peers = std::make_shared<second_stream>(share.peers);
    return options;
  }

  /// With a vector for every thread that fetches it.
  static std::size_t batch_bytes(const batch_limits& limits, int vocabulary) {
    return round_up<std::size_t>(batch_packer::most_bytes(limits, vocabulary), fetch_threads * sizeof(uint4));
  }

  static std::size_t staging_bytes_for(std::size_t weight_bytes, int threads) {
    return weight_loader::piece_bytes * weight_loader::threads_for(weight_bytes, threads);
  }

  static std::size_t free_bytes(const load_options& options) {
    std::size_t free = 0;
    std::size_t total = 0;
    cuda_kernels::check(cudaMemGetInfo(&free, &total), "querying memory");
    // A caller's pool may hold most of the device already; if the model does not fit, it will say so.
    return options.memory.allocate ? total : free;
  }

  /// Memory that is given back only once the stream has stopped using it.
  [[nodiscard]] allocator stream_ordered(const allocator& callers) const {
    cudaStream_t stream = stream_;
    if (callers.allocate && callers.release) {
      return {callers.allocate, [stream, release = callers.release](void* memory) {
                static_cast<void>(cudaStreamSynchronize(stream));
                release(memory);
              }};
    }
    if (callers.allocate || callers.release) return callers;
    return {
        [stream](std::size_t bytes) {
          void* memory = nullptr;
          cuda_kernels::check(cudaMallocAsync(&memory, bytes, stream),
                              fmt::format("allocating {} bytes", bytes));
          return memory;
        },
        [stream](void* memory) {
          static_cast<void>(cudaFreeAsync(memory, stream));
          static_cast<void>(cudaStreamSynchronize(stream));  // The pool returns memory to the device here.
        }};
  }

  void load_weights(const model_weights& loader, std::byte* host, const buffer& device,
                    std::size_t staging_bytes, const load_options& options) {
    loader.load_floats(lowered_.memory(), [&](void* address, const std::vector<float>& table) {
      cuda_kernels::check(cudaMemcpyAsync(address, table.data(), table.size() * sizeof(float),
                                          cudaMemcpyHostToDevice, stream_),
                          "copying a table");
    });
    std::atomic<std::size_t> next = 0;
    loader.load(lowered_.memory().weights_to_load(),
                static_cast<int>(staging_bytes / weight_loader::piece_bytes), options.events, [&] {
                  const std::size_t offset = next.fetch_add(weight_loader::piece_bytes);
                  return sink{host + offset, static_cast<std::byte*>(device.get()) + offset, info_.type,
                              stream_, cuda_kernels::device_scope(device_)};
                });
    cuda_kernels::check(cudaStreamSynchronize(stream_), "loading weights");
  }

  /// Either side may have drawn the tokens, and either may look them up in the next step.
  void share_sampled(const slot& done) {
    const cuda_kernels::device_scope scope(device_);
    const batch_view& batch = twin_batch_->view(0);
    for (int output = 0; output < done.outputs; ++output) batch.publish(output, done.results[output].token);
    link_.copy(sampled_.get(), batch.sampled, sizeof(token_id) * done.outputs, cudaMemcpyHostToDevice);
  }

  [[nodiscard]] std::byte* block_of(const batch_part& part, void* blocks) const {
    return static_cast<std::byte*>(blocks) + (part.index * part_bytes_);
  }

  batch_view view_of(const batch_part& part, void* blocks, const slot& from) {
    return batch_packer::view(part, block_of(part, blocks),
                              {lowered_.history(), info_.limits.page_tokens,
                               static_cast<token_id*>(sampled_.get()), from.results, from.top});
  }

  void pack(const slot& to) {
    for (const batch_part& part : parts_.all())
      packer_.pack(part, info_, block_of(part, to.block), block_of(part, batch_.get()));
    if (twin_batch_) twin_batch_->begin(parts_.all(), info_, twins_.history(), to.results, to.top);
  }

  /// Launches the copy of a slot's batch.
  void fetch(const slot& from, cuda_kernels::launcher& queue) {
    for (const batch_part& part : parts_.all()) {
      const std::byte* const source = block_of(part, from.block);
      const cuda_kernels::batch_transfer transfer{
          reinterpret_cast<const uint4*>(source), reinterpret_cast<uint4*>(block_of(part, batch_.get())),
          view_of(part, from.block, from), batch_packer::cells(part.shape, source), lowered_.history()};
      // A token takes at least 16 bytes, so each has a thread.
      const std::size_t blocks =
          ceil_div<std::size_t>(batch_packer::fixed_bytes(part.shape), fetch_threads * sizeof(uint4));
      queue.break_chain();
      queue.launch(cuda_kernels::fetch_batch_kernel<fetch_threads>, {dim3(blocks), fetch_threads}, transfer);
    }
  }

  /// Valid until the next call.
  running_step step_of(const batch_part& part, const slot& from, cuda_kernels::launcher& queue) {
    // Kernels read the batch and the cache before they wait, so neither may still be changing.
    queue.break_chain();
    step_ = {view_of(part, batch_.get(), from), &queue};
    return {{&step_.batch, &step_, &queue == &capturing_ ? &capturing_link_ : &link_},
            {twin_batch_ ? &twin_batch_->view(part.index) : nullptr, nullptr, &link_},
            part.cached_tokens};
  }

  [[nodiscard]] bool is_held() const { return newest_.late_masks > 0; }

  std::optional<cuda_kernels::device_scope> while_dying_;  ///< First, so that it outlasts the handles.
  int device_;
  cuda_kernels::owned_stream own_stream_;
  cuda_kernels::owned_stream mask_stream_ = cuda_kernels::make_stream();
  cudaStream_t stream_;
  cuda_kernels::launcher direct_;
  cuda_kernels::launcher capturing_;  ///< Never on the caller's stream.
  cuda_link link_{direct_};
  cuda_link capturing_link_{capturing_};
  std::unique_ptr<profiler> nvtx_;
  profiler* ranges_;
  lowered_model lowered_;
  step_parts parts_;
  bool eager_;
  model_info info_;
  std::size_t part_bytes_;  ///< Of a packed batch. A slot and the device have room for each part's.
  // Freeing a device buffer waits for the stream, so what the stream uses is declared before them.
  cuda_kernels::pinned_memory pinned_;
  std::array<slot, depth> slots_;
  step_graphs graphs_;
  buffer memory_;
  buffer batch_;
  buffer sampled_;
  buffer pools_;
  detail::twin_block twins_;
  std::optional<host_batch> twin_batch_;
  batch_packer packer_;
  typename Backend::step step_;
  batch_shape newest_;
  int oldest_ = 0;
  int queued_ = 0;
};

inline std::string find_problem(cuda /*backend*/, const load_options& options) {
  int major = 0;
  const cudaError_t status =
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, options.device);
  if (status != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    return fmt::format("GPU {} cannot be used: {}", options.device, cudaGetErrorString(status));
  }
  return major >= 8
             ? ""
             : fmt::format("GPU {} has compute capability {}; 8.0 is the least", options.device, major);
}

template <std::derived_from<cuda> Backend>
model_info measure_model(Backend /*backend*/, const model_definition& definition, const tensor_source& source,
                         const load_options& options) {
  const cuda_kernels::device_scope scope(options.device);
  return cuda_model<Backend>::lower(definition, source, options).info();
}

template <std::derived_from<cuda> Backend>
std::unique_ptr<model> make_model(Backend /*backend*/, const model_definition& definition,
                                  const tensor_source& source, const load_options& options) {
  require(options.stream != cudaStreamPerThread,
          "cudaStreamPerThread is another stream in each thread; pass a stream that you made");
  const cuda_kernels::device_scope scope(options.device);
  cuda_kernels::check(cudaSetDevice(options.device), "selecting the device");
  return std::make_unique<cuda_model<Backend>>(definition, source, options);
}

}  // namespace stagecraft
