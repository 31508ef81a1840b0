#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <utility>

#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/engine/cuda_link.cuh"

namespace stagecraft {

/// Puts another exchange's transfers on a stream of their own, which events join to the model's, in a graph
/// too. A transfer's start only marks where its values are ready. The work is queued at its finish, behind
/// that mark: by then the GPU has the other half's kernels, so they run even while the host carries it.
class second_stream final : public exchange {
 public:
  /// The device must be current.
  explicit second_stream(std::shared_ptr<exchange> peers) : peers_(std::move(peers)) {}

  void start(const transfer& moved, const any_step& on) override {
    record(ready_for(moved, started_), stream_of(on));
  }

  void finish(const transfer& moved, const any_step& on) override {
    wait(stream_.get(), ready_for(moved, finished_));
    const any_step apart{on.batch, nullptr, &link_};
    peers_->start(moved, apart);
    peers_->finish(moved, apart);
    record(done_.get(), stream_.get());
    wait(stream_of(on), done_.get());
  }

  void note_progress() override { peers_->note_progress(); }
  void abandon() noexcept override { peers_->abandon(); }

 private:
  /// Its kernels take the first processors that fall free.
  static cuda_kernels::owned_stream make_urgent_stream() {
    int highest = 0;
    cuda_kernels::check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "creating a stream");
    cudaStream_t stream = nullptr;
    cuda_kernels::check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
                        "creating a stream");
    return cuda_kernels::owned_stream(stream);
  }

  static cudaStream_t stream_of(const any_step& on) { return static_cast<cudaStream_t>(on.link->stream()); }
  static void record(cudaEvent_t event, cudaStream_t stream) {
    cuda_kernels::check(cudaEventRecord(event, stream), "queueing a transfer");
  }
  static void wait(cudaStream_t stream, cudaEvent_t event) {
    cuda_kernels::check(cudaStreamWaitEvent(stream, event), "queueing a transfer");
  }

  /// The halves' sums and gathers take turns. A pipeline's transfers finish at once, between them.
  cudaEvent_t ready_for(const transfer& moved, std::size_t& count) const {
    const bool waits = moved.what == transfer::kind::sum || moved.what == transfer::kind::gather;
    return ready_.at(waits ? count++ % 2 : 2).get();
  }

  std::shared_ptr<exchange> peers_;
  cuda_kernels::owned_stream stream_ = make_urgent_stream();
  cuda_kernels::launcher queue_{stream_.get()};
  cuda_link link_{queue_};
  std::array<cuda_kernels::owned_event, 3> ready_{cuda_kernels::make_event(), cuda_kernels::make_event(),
                                                  cuda_kernels::make_event()};
  cuda_kernels::owned_event done_ = cuda_kernels::make_event();
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
};

}  // namespace stagecraft
