#pragma once

#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <string_view>
#include <thread>
#include <utility>

#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/kernels/cuda/runtime.cuh"
#include "stagecraft/parallel/communicator.hpp"
#include "stagecraft/parallel/rank_grid.hpp"

namespace stagecraft {

/// Carries tensors from GPU to GPU on the model's stream, so that its graphs hold the transfers too. Each
/// rank needs a GPU of its own. It has no kernels, so any compiler takes it.
class nccl_exchange final : public exchange {
 public:
  /// For `parallel_options::gpu_exchange`. All ranks call it together.
  static std::shared_ptr<exchange> make(communicator& ranks, const rank_grid& grid, int device) {
    auto made = std::make_shared<nccl_exchange>(grid);
    const cuda_kernels::device_scope scope(device);
    made->tensor_ = connect(ranks, grid.first_of(grid.stage()), grid.tensor_ranks, device);
    if (grid.stages > 1) made->all_ = connect(ranks, 0, ranks.size(), device);
    return made;
  }

  explicit nccl_exchange(const rank_grid& grid) : grid_(grid) {}
  /// No transfer is queued by now, and unlike `ncclCommDestroy` this waits for no other rank.
  ~nccl_exchange() override { abandon(); }

  void start(const transfer& moved, const any_step& on) override {
    auto* const stream = static_cast<cudaStream_t>(on.link->stream());
    const tensor& values = moved.values;
    const int rows = on.batch->rows_of(values);
    const std::size_t count = values.elements(rows);
    const ncclDataType_t type = type_of(values.type);
    switch (moved.what) {
      case transfer::kind::sum:
        return check(ncclAllReduce(values.data, values.data, count, type, ncclSum, live(tensor_), stream),
                     "a sum");
      case transfer::kind::gather:
        check(ncclAllGather(values.data, moved.scratch, count, type, live(tensor_), stream), "a gather");
        return join(moved, rows, stream);
      case transfer::kind::send:
        return check(ncclSend(values.data, count, type, grid_.next(), live(all_), stream), "sending");
      case transfer::kind::receive:
        return check(ncclRecv(values.data, count, type, grid_.previous(), live(all_), stream), "receiving");
    }
  }

  /// The stream's order does it.
  void finish(const transfer& /*moved*/, const any_step& /*on*/) override {}

  /// An abort may wait for the graphs that hold its group, so each has a thread.
  void abandon() noexcept override {
    const auto abort = [](std::atomic<ncclComm_t>& group) {
      if (ncclComm_t taken = group.exchange(nullptr)) static_cast<void>(ncclCommAbort(taken));
    };
    const auto other = std::async(std::launch::async | std::launch::deferred, abort, std::ref(all_));
    abort(tensor_);
    other.wait();
  }

 private:
  static void check(ncclResult_t status, std::string_view doing) {
    if (status != ncclSuccess)
      fail("nccl: {} failed: {}; {}", doing, ncclGetErrorString(status), ncclGetLastError(nullptr));
  }

  static ncclComm_t live(const std::atomic<ncclComm_t>& group) {
    ncclComm_t now = group;
    require(now != nullptr, "nccl: the job has failed");
    return now;
  }

  static ncclDataType_t type_of(element_type type) {
    if (type == element_type::f32) return ncclFloat32;
    return type == element_type::bf16 ? ncclBfloat16 : ncclFloat16;
  }

  /// Joins the group of `count` ranks from `first` on. NCCL waits for ever for a rank that has stopped, so a
  /// thread does that, and is left behind if the job fails.
  static ncclComm_t connect(communicator& ranks, int first, int count, int device) {
    constexpr std::chrono::seconds longest{300};
    ncclUniqueId id{};
    if (ranks.rank() == first) check(ncclGetUniqueId(&id), "starting");
    id = packet_reader(ranks.all_gather(packet_writer().put(id).take())[first]).get<ncclUniqueId>();
    std::packaged_task<ncclComm_t()> task([id, count, device, own = ranks.rank() - first] {
      cuda_kernels::check(cudaSetDevice(device), "selecting the device");
      ncclComm_t group = nullptr;
      check(ncclCommInitRank(&group, count, id, own), "connecting");
      return group;
    });
    std::future<ncclComm_t> joined = task.get_future();
    std::thread(std::move(task)).detach();
    const auto start = std::chrono::steady_clock::now();
    while (joined.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) {
      ranks.note_progress();
      require(std::chrono::steady_clock::now() - start < longest, "nccl: connecting has taken {} s",
              longest.count());
    }
    return joined.get();
  }

  /// From [rank][row] to [row][rank].
  static void join(const transfer& moved, int rows, cudaStream_t stream) {
    const std::size_t part_bytes = moved.values.width * size_of(moved.values.type);
    const std::size_t row_bytes = moved.whole.width * size_of(moved.values.type);
    for (std::size_t done = 0; done < row_bytes; done += part_bytes) {
      cuda_kernels::check(
          cudaMemcpy2DAsync(static_cast<std::byte*>(moved.whole.data) + done, row_bytes,
                            static_cast<const std::byte*>(moved.scratch) + (done * rows), part_bytes,
                            std::min(part_bytes, row_bytes - done), rows, cudaMemcpyDeviceToDevice, stream),
          "joining the ranks' rows");
    }
  }

  rank_grid grid_;
  std::atomic<ncclComm_t> tensor_ = nullptr;
  std::atomic<ncclComm_t> all_ = nullptr;
};

}  // namespace stagecraft
