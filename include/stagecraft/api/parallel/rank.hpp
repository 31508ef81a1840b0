#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "stagecraft/api/load_model.hpp"
#include "stagecraft/api/parallel/agreement.hpp"
#include "stagecraft/api/parallel/placement.hpp"
#include "stagecraft/engine/following_rank.hpp"
#include "stagecraft/engine/leading_model.hpp"
#include "stagecraft/parallel/host_exchange.hpp"

namespace stagecraft::detail {

/// One rank's way through a job: it checks that the ranks agree, loads its share, and then leads or follows.
class job_rank {
 public:
  explicit job_rank(parallel_options split) : split_(std::move(split)) {
    require(split_.ranks != nullptr,
            "parallel_options::ranks is null; give a transport, such as mpi_transport");
    require_between("patience in ms", split_.patience.count(), 20, std::int64_t{1} << 32);
    ranks_ = std::make_unique<communicator>(split_.ranks, split_.patience);
    grid_ = {ranks_->rank(), split_.tensor, split_.pipeline};
  }

  [[nodiscard]] bool leads() const { return grid_.rank == 0; }

  /// Tells the other ranks if `work` throws.
  auto or_fail(const auto& work) { return ranks_->or_fail(work); }

  [[nodiscard]] communicator::working start_work() { return communicator::working(*ranks_); }

  [[gnu::cold]] void check_settings(const load_options& options) {
    settings_of(split_, options).require_of(*ranks_);
    require_between("the number of tensor ranks", split_.tensor, 1, 1024);
    require_between("the number of pipeline stages", split_.pipeline, 1, 1024);
    require(split_.tensor * split_.pipeline == ranks_->size(),
            "{} tensor ranks times {} pipeline stages need {} ranks, and there are {}", split_.tensor,
            split_.pipeline, split_.tensor * split_.pipeline, ranks_->size());
    require(split_.tensor > 1 || (!split_.overlap && !split_.spread_experts),
            "overlap and spread experts need more than one tensor rank");
  }

  [[gnu::cold]] void load(const family_entry& family, const config& file, const tensor_source& checkpoint,
                          load_options options) {
    const auto busy = start_work();
    checkpoint_of(file, full_source(file, checkpoint, options).get(), *ranks_).require_of(*ranks_);
    options.events.on_progress = [this, shown = options.events](const progress& state) {
      ranks_->note_progress();
      shown.report(state);
    };
    options.share = {place(family, options), grid_.tensor_rank(),   split_.tensor, grid_.stage(),
                     split_.pipeline,        split_.spread_experts, split_.overlap};
    share_ = load_model(family, file, checkpoint, options);
    agreed_ = agree_on(share_->info(), *ranks_);
    if (agreed_.backend != cuda::name && split_.tensor > 1)
      agreed_.limits.scored = rows_to_score(agreed_.vocab_size);
    ranks_->on_failure([peers = options.share.peers, listener = split_.on_failure](const std::string& cause) {
      if (listener) listener(cause);
      peers->abandon();
    });
  }

  /// Rank 0's model, which takes the job over.
  std::unique_ptr<model> lead() {
    return std::make_unique<leading_model>(std::move(ranks_), grid_, std::move(share_), std::move(agreed_));
  }

  void follow() { following_rank(*share_, *ranks_, grid_).serve(); }

 private:
  /// While a row of logits is gathered on the host, a rank holds it, its own slice, and a packet of each
  /// slice.
  static int rows_to_score(int vocabulary) {
    constexpr std::int64_t room = std::int64_t{96} << 20U;
    return static_cast<int>(std::max<std::int64_t>(1, room / (10 * std::int64_t{vocabulary}) / 16) * 16);
  }

  /// Gives the rank its threads and its GPU, and chooses how tensors travel.
  std::shared_ptr<exchange> place(const family_entry& family, load_options& options) {
    const int threads = threads_of_rank(*ranks_);
    if (options.threads == 0) options.threads = threads;
    const auto is_usable = [&](int device) { return family.gpu.problem({.device = device}).empty(); };
    const bool on_gpu =
        (options.backend == backend_choice::automatic || options.backend == backend_choice::cuda) &&
        family.gpu.build != nullptr && is_usable(options.device);
    agreement().add("running on a GPU", on_gpu).require_of(*ranks_);
    if (on_gpu) {
      const gpu_place own = gpu_of_rank(*ranks_, options.device, [&](int device) {
        return options.stream == nullptr && is_usable(device);
      });
      options.device = own.device;
      if (split_.gpu_exchange && !own.is_shared) return split_.gpu_exchange(*ranks_, grid_, own.device);
      if (leads())
        options.events.warn(fmt::format("tensors go through the host, without CUDA graphs: {}",
                                        own.is_shared ? "ranks share a GPU" : "NCCL is not in use"));
      options.eager = true;
    }
    return std::make_shared<host_exchange>(*ranks_, grid_);
  }

  parallel_options split_;
  std::unique_ptr<communicator> ranks_;
  rank_grid grid_;
  std::unique_ptr<model> share_;
  model_info agreed_;
};

}  // namespace stagecraft::detail
