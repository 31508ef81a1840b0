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
#include <mutex>
#include <string_view>
#include <thread>

#include "stagecraft/dispatch/model_share.hpp"
#include "stagecraft/kernels/cuda/runtime.cuh"
#include "stagecraft/parallel/communicator.hpp"
#include "stagecraft/parallel/rank_grid.hpp"

namespace stagecraft {

/// Carries tensors from GPU to GPU on the stream that it is given, so that graphs hold the transfers too.
/// Each rank needs a GPU of its own. It has no kernels, so any compiler takes it.
///
/// NCCL may be aborted only while no thread is inside it. So its groups never block: a call returns at once
/// and is then polled, both under a lock that `abandon` takes too.
class nccl_exchange final : public exchange {
 public:
  /// For `parallel_options::gpu_exchange`. All ranks call it together.
  static std::shared_ptr<exchange> make(communicator& ranks, const rank_grid& grid, int device) {
    const cuda_kernels::device_scope scope(device);
    auto made = std::make_shared<nccl_exchange>(grid);
    made->connect(made->tensor_, ranks, grid.first_of(grid.stage()), grid.tensor_ranks);
    if (grid.stages > 1) made->connect(made->all_, ranks, 0, ranks.size());
    return made;
  }

  explicit nccl_exchange(const rank_grid& grid) : grid_(grid) {}
  /// No transfer is queued by now, and unlike `ncclCommDestroy` this waits for no other rank.
  ~nccl_exchange() override { abandon(); }

  void start(const transfer& moved, const any_step& on) override {
    auto* const stream = static_cast<cudaStream_t>(on.link->stream());
    void* const values = moved.values.data;
    const int rows = on.batch->rows_of(moved.values);
    const std::size_t count = moved.values.elements(rows);
    const ncclDataType_t type = type_of(moved.values.type);
    switch (moved.what) {
      case transfer::kind::sum:
        return complete("a sum", tensor_,
                        [&] { return ncclAllReduce(values, values, count, type, ncclSum, tensor_, stream); });
      case transfer::kind::gather:
        complete("a gather", tensor_,
                 [&] { return ncclAllGather(values, moved.scratch, count, type, tensor_, stream); });
        return join(moved, rows, stream);
      case transfer::kind::send:
        return complete("sending", all_,
                        [&] { return ncclSend(values, count, type, grid_.next(), all_, stream); });
      case transfer::kind::receive:
        return complete("receiving", all_,
                        [&] { return ncclRecv(values, count, type, grid_.previous(), all_, stream); });
    }
  }

  /// The stream's order does it.
  void finish(const transfer& /*moved*/, const any_step& /*on*/) override {}

  /// An abort may wait for the graphs that hold its group, so each has a thread.
  void abandon() noexcept override {
    if (is_abandoned_.exchange(true)) return;
    {
      const std::scoped_lock last_call_is_over(calling_);
    }
    const auto abort = [](ncclComm_t group) {
      if (group != nullptr) static_cast<void>(ncclCommAbort(group));
    };
    const auto other = std::async(std::launch::async | std::launch::deferred, abort, all_);
    abort(tensor_);
    other.wait();
  }

 private:
  static void check(ncclResult_t status, std::string_view doing) {
    if (status != ncclSuccess)
      fail("nccl: {} failed: {}; {}", doing, ncclGetErrorString(status), ncclGetLastError(nullptr));
  }

  static ncclDataType_t type_of(element_type type) {
    if (type == element_type::f32) return ncclFloat32;
    return type == element_type::bf16 ? ncclBfloat16 : ncclFloat16;
  }

  /// Makes a call on a group, and pauses until NCCL has done its part on the host: a transfer is then on
  /// its stream.
  void complete(std::string_view doing, const ncclComm_t& group, const std::function<ncclResult_t()>& call,
                const std::function<void()>& pause = std::this_thread::yield) {
    for (bool is_first = true;; is_first = false, pause()) {
      const std::scoped_lock lock(calling_);
      require(!is_abandoned_, "nccl: the job has failed");
      ncclResult_t status = is_first ? call() : ncclInProgress;
      if (status == ncclSuccess || status == ncclInProgress)
        check(ncclCommGetAsyncError(group, &status), doing);
      if (status != ncclInProgress) return check(status, doing);
    }
  }

  /// Joins the group of `count` ranks from `first` on, with the current device.
  void connect(ncclComm_t& group, communicator& ranks, int first, int count) {
    constexpr std::chrono::seconds longest{300};
    ncclUniqueId id{};
    if (ranks.rank() == first) check(ncclGetUniqueId(&id), "starting");
    id = packet_reader(ranks.all_gather(packet_writer().put(id).take())[first]).get<ncclUniqueId>();
    ncclConfig_t settings = NCCL_CONFIG_INITIALIZER;
    settings.blocking = 0;
    const auto start = std::chrono::steady_clock::now();
    const auto pause = [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      ranks.note_progress();
      require(std::chrono::steady_clock::now() - start < longest, "nccl: connecting has taken {} s",
              longest.count());
    };
    complete(
        "connecting", group,
        [&] { return ncclCommInitRankConfig(&group, count, id, ranks.rank() - first, &settings); }, pause);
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
  std::mutex calling_;
  std::atomic<bool> is_abandoned_ = false;
  ncclComm_t tensor_ = nullptr;
  ncclComm_t all_ = nullptr;
};

}  // namespace stagecraft
